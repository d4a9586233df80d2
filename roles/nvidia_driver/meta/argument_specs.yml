argument_specs:
  main:
    short_description: The NVIDIA driver, at one exact version
    options:
      nvidia_driver_enabled:
        type: str
        default: auto
        description: With auto, a host without GPUs is skipped. With never, you look after the driver.
        choices:
          - auto
          - never
      nvidia_driver_source:
        type: str
        default: nvidia
        description: Whose packages to install.
        choices:
          - nvidia
          - distribution
      nvidia_driver_branch:
        type: int
        default: 0
        description: A branch such as 580. With 0, the installed one, or else the one that suits the GPUs.
      nvidia_driver_version:
        type: str
        default: ''
        description: An exact version, also an older one. If empty, the installed one, or else the branch's default.
      nvidia_driver_flavour:
        type: str
        default: auto
        description: The kernel module.
        choices:
          - auto
          - open
          - proprietary
      nvidia_driver_gsp:
        type: str
        default: auto
        description: GSP firmware. With auto it is off only for the proprietary module on g4dn and g5.
        choices:
          - auto
          - enabled
          - disabled
      nvidia_driver_module_options:
        type: list
        default: []
        description: More options for the module, each as NAME=VALUE.
        elements: str
      nvidia_driver_fabric_manager:
        type: str
        default: auto
        description: With auto, it is installed on machines with NVSwitch.
        choices:
          - auto
          - always
          - never
      nvidia_driver_pci_ids:
        type: list
        default: []
        description: PCI device ids to choose the driver by, in place of the host's own GPUs.
        elements: str
      nvidia_driver_allow_secure_boot:
        type: bool
        default: false
        description: Go on under Secure Boot, because DKMS's key is enrolled.
      nvidia_driver_reboot:
        type: bool
        default: false
        description: Reboot when the driver needs it. Only the jobs of slots are waited for.
      nvidia_driver_repository_url:
        type: str
        default: https://developer.download.nvidia.com/compute/cuda/repos
        description: NVIDIA's repositories, or a mirror.
