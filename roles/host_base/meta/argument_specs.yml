argument_specs:
  main:
    short_description: Preflight, network settings, time, limits, log caps and scratch space
    options:
      host_base_minimum_free_gib:
        type: int
        default: 20
        description: The least free disk space to begin with.
      host_base_proxy:
        type: str
        default: ''
        description: An HTTP proxy for packages, Docker, logins and jobs. It cannot hold a password.
      host_base_no_proxy:
        type: list
        default: []
        description: Hosts that are reached without the proxy, besides loopback.
        elements: str
      host_base_ca_certificates:
        type: list
        default: []
        description: PEM files on the controller, from the inventory's folder, for the host and its jobs to trust.
        elements: str
      host_base_package_mirrors:
        type: dict
        default: {}
        description: The URL of a mirror for each URL in the host's apt or dnf sources.
      host_base_pip_index_url:
        type: str
        default: ''
        description: A mirror of PyPI.
      host_base_conda_channel:
        type: str
        default: ''
        description: The URL of a mirror of conda-forge.
      host_base_time_sync:
        type: bool
        default: true
        description: Keep the clock in step, with the service that the host has, or else chrony.
      host_base_open_files:
        type: int
        default: 524288
        description: The limit on open files for logins.
      host_base_sysctl:
        type: dict
        default:
          fs.inotify.max_user_instances: 1024
          fs.inotify.max_user_watches: 1048576
          vm.max_map_count: 1048576
        description: Kernel settings. They are written but not applied inside a container.
      host_base_journal_max_mib:
        type: int
        default: 1024
        description: The most disk space that the journal takes.
      host_base_scratch_disks:
        type: list
        default:
          - /dev/disk/by-id/*NVMe_Instance_Storage_*
        description: Patterns of disks that become scratch space if they are blank. Empty turns it off.
        elements: str
      host_base_scratch_dir:
        type: str
        default: /var/lib/gpu-runner-scratch
        description: A new or empty folder, on which scratch space is mounted. A purge deletes its contents.
