- name: Ask apt which versions there are
  when:
    - __common_apt and not ansible_check_mode
    - __nvidia_driver_plan.version != __nvidia_driver_plan.previous.version | default(none)
      or __nvidia_driver_plan.flavour != __nvidia_driver_plan.previous.flavour
  block:
    - name: Prepare apt
      ansible.builtin.import_role: {name: gpu_runner.kit.common, tasks_from: apt_binding}

    - name: Update the package lists
      ansible.builtin.apt:
        update_cache: true
        lock_timeout: 600
      changed_when: false

    - name: List the module's versions
      ansible.builtin.command:
        argv: [apt-cache, madison, "{{ __nvidia_driver_plan.packages[0] }}"]
      changed_when: false
      register: __nvidia_driver_listed

    - name: Settle the version
      vars:
        __nvidia_driver_offered: >-
          {{ __nvidia_driver_listed.stdout | regex_findall('\| +(\d\S*) \|') | map('gpu_runner.kit.upstream_version') | unique }}
        # A version that is asked for, or else the newest of the branch: the open module may lag behind the rest.
        __nvidia_driver_fitting: >-
          {{ __nvidia_driver_offered | select('eq', __nvidia_driver_plan.version)
             if nvidia_driver_version or nvidia_driver_source == 'nvidia'
             else __nvidia_driver_offered | select('match', __nvidia_driver_plan.branch ~ '[.]') }}
      block:
        - name: Check that the version is on offer
          ansible.builtin.assert:
            quiet: true
            that: __nvidia_driver_fitting | length > 0
            fail_msg: >-
              {{ __nvidia_driver_plan.packages[0] }} is not on offer at {{ __nvidia_driver_plan.version or __nvidia_driver_plan.branch }}.
              Set nvidia_driver_version to one of: {{ __nvidia_driver_offered[:12] | join(', ') or 'none; check the sources' }}.

        - name: Note the version
          ansible.builtin.set_fact:
            __nvidia_driver_plan: "{{ __nvidia_driver_plan | combine({'version': __nvidia_driver_fitting[0]}) }}"

- name: Install the driver, or leave the host as it was
  block:
    - name: Install the chosen driver
      ansible.builtin.import_tasks: install_set.yml
      vars:
        __nvidia_driver_set: "{{ __nvidia_driver_plan }}"
        __nvidia_driver_replaced: "{{ __nvidia_driver_plan.previous.version | default('') }}"
  rescue:
    - name: Go back
      ansible.builtin.include_tasks: go_back.yml

- name: Remove the module of the other flavour
  when: __nvidia_driver_plan.previous.packages[0] | default(none) not in [none, __nvidia_driver_plan.packages[0]] and not ansible_check_mode
  ansible.builtin.package:
    name: "{{ __nvidia_driver_plan.previous.packages[0] }}"
    state: absent
