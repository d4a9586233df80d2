__nvidia_driver_wanted: "{{ nvidia_driver_enabled == 'auto' and __common_gpu_host }}"
__nvidia_driver_settings:
  source: "{{ nvidia_driver_source }}"
  branch: "{{ nvidia_driver_branch | int }}"
  version: "{{ nvidia_driver_version }}"
  flavour: "{{ nvidia_driver_flavour }}"
  gsp: "{{ nvidia_driver_gsp }}"
  module_options: "{{ nvidia_driver_module_options }}"
  fabric_manager: "{{ nvidia_driver_fabric_manager }}"
  pci_ids: "{{ nvidia_driver_pci_ids }}"
  allow_secure_boot: "{{ nvidia_driver_allow_secure_boot | bool }}"
__nvidia_driver_source: "{{ __common_platform.driver[nvidia_driver_source] }}"
__nvidia_driver_repository: >-
  {{ nvidia_driver_repository_url }}/{{ __common_platform.nvidia_repository.name }}/{{ __common_architecture.nvidia }}/
__nvidia_driver_patterns: ["*nvidia*", "cuda-drivers*", "libcuda*", "libnvcuvid*", "libnvoptix*", "libnvsdm*", "libxnvctrl*"]
__nvidia_driver_pin_file: /etc/apt/preferences.d/00-gpu-runner-nvidia-driver
__nvidia_driver_options_file: /etc/modprobe.d/gpu-runner-nvidia.conf
__nvidia_driver_unbuilt: >-
  {{ __common_host | gpu_runner.kit.kernels_without(__nvidia_driver_set.version, __nvidia_driver_set.flavour) }}
# Only a machine with its own kernel and its GPUs can load the module.
__nvidia_driver_can_load: "{{ not (__common_host.container or __common_baking or ansible_check_mode) }}"
__nvidia_driver_services: "{{ ['nvidia-persistenced'] + (['nvidia-fabricmanager'] if __nvidia_driver_plan.fabric_manager else []) }}"
