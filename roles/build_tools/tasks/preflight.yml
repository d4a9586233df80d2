- name: Check the patchelf version
  ansible.builtin.assert:
    quiet: true
    that:
      - build_tools_patchelf_version | string is match('\d+\.\d+\.\d+$')
      - build_tools_patchelf_version | string is version('0.14.5', '>=')
      - build_tools_patchelf_version not in ['0.17.0', '0.18.0']
    fail_msg: >-
      patchelf {{ build_tools_patchelf_version }} will not do: 0.17.0 and 0.18.0 write libraries that crash, and auditwheel
      refuses those before 0.14.5. Set build_tools_patchelf_version to a whole version such as 0.17.2.

- name: Check the programs on PATH, and the image file
  vars:
    __build_tools_in_the_way: "{{ __common_host.own_programs | intersect(__build_tools_programs) | sort }}"
    __build_tools_problems:
      - >-
        {{ '' if not __build_tools_in_the_way else
           'The host has its own %s in /usr/local/bin, where the pinned ones go. Move it away.' | format(__build_tools_in_the_way | join(', ')) }}
      - >-
        {{ '' if __build_tools_image_file or not build_tools_image_file else
           build_tools_image_file ~ ' is not a file on the controller. Give its path from the folder of the inventory.' }}
  ansible.builtin.assert:
    quiet: true
    that: __build_tools_problems | select | length == 0
    fail_msg: "{{ __build_tools_problems | select | join(' ') }}"
