__build_tools_prefix: "{{ __common_prefix }}/conda"
__build_tools_channel: "{{ host_base_conda_channel | default('') or 'conda-forge' }}"
__build_tools_programs: [ccache, conda, patchelf, uv]
__build_tools_image_options: "{{ ['--json'] + (['--file=/etc/gpu-runner/images.yml'] if build_tools_image_file else []) + ['--'] }}"
__build_tools_image_file: "{{ build_tools_image_file | gpu_runner.kit.controller_file(__common_controller_folders) }}"
