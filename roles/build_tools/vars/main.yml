__build_tools_prefix: "{{ __common_prefix }}/conda"
__build_tools_channel: "{{ host_base_conda_channel | default('') or 'conda-forge' }}"
__build_tools_programs: [ccache, conda, patchelf, uv]
__build_tools_image_options: "{{ ['--json'] + (['--file=/etc/gpu-runner/images.yml'] if build_tools_image_file else []) + ['--'] }}"
__build_tools_image_file: "{{ build_tools_image_file | gpu_runner.kit.controller_file(__common_controller_folders) }}"
__build_tools_packages: "{{ __common_platform.build_packages + build_tools_extra_packages }}"
__build_tools_files:
  condarc.j2: "{{ __build_tools_prefix }}/.condarc"
  conda.sh.j2: /etc/profile.d/gpu-runner-conda.sh
  environment.j2: /etc/gpu-runner/environment.d/conda.conf

__build_tools_declared:
  packages: "{{ __build_tools_packages }}"
  templates: "{{ __build_tools_files }}"
  facts:
    images.present: "{{ dict(build_tools_images | product(['present'])) }}"
    tools.version:
      ccache: "{{ build_tools_ccache_version }} at /usr/local/bin/ccache"
      conda: "{{ build_tools_conda_version }} at /usr/local/bin/conda"
      patchelf: "{{ build_tools_patchelf_version }} at /usr/local/bin/patchelf"
      uv: "{{ build_tools_uv_version }} at /usr/local/bin/uv"
