argument_specs:
  main:
    short_description: Compilers, conda, patchelf, uv and ccache
    options:
      build_tools_patchelf_version:
        type: str
        default: 0.17.2
        description: Neither 0.17.0 nor 0.18.0.
      build_tools_conda_version:
        type: str
        default: 26.7.3
        description: From conda-forge.
      build_tools_uv_version:
        type: str
        default: 0.12.21
        description: From conda-forge.
      build_tools_ccache_version:
        type: str
        default: '4.14'
        description: From conda-forge.
      build_tools_extra_packages:
        type: list
        default: []
        description: More packages of the distribution.
        elements: str
