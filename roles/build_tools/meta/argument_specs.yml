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
      build_tools_images:
        type: list
        default: []
        description: Catalogue images to build or pull ahead of the first job.
        elements: str
      build_tools_image_file:
        type: str
        default: ''
        description: A project's gpu-runner-images.yml on the controller, for those images. Its lock goes with it.
      build_tools_image_registry:
        type: str
        default: ''
        description: The registry in which the host and its jobs look for an image before they build it.
