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
