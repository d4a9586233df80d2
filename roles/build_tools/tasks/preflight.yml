- name: Check the patchelf version
  ansible.builtin.assert:
    quiet: true
    that:
      - build_tools_patchelf_version | string is match('\d+\.\d+\.\d+$')
      - build_tools_patchelf_version | string is version(__common_faults.oldest_patchelf, '>=')
      - build_tools_patchelf_version not in __common_faults.broken_patchelf
    fail_msg: >-
      patchelf {{ build_tools_patchelf_version }} will not do: {{ __common_faults.broken_patchelf | join(' and ') }} write
      libraries that crash, and auditwheel refuses those before {{ __common_faults.oldest_patchelf }}.
      Set build_tools_patchelf_version to a whole version such as 0.17.2.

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
