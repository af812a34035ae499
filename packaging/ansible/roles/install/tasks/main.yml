- name: Install hostagent from a repository
  ansible.builtin.dnf:
    name: "{{ hostagent_package }}"
  when: hostagent_rpm | length == 0

- name: Copy the RPM
  ansible.builtin.copy:
    src: "{{ hostagent_rpm }}"
    dest: /var/cache/hostagent.rpm
    mode: "0644"
  register: hostagent_copy
  when: hostagent_rpm | length > 0

- name: Look whether it is the one that is installed
  ansible.builtin.shell: rpm --query "$(rpm --query --package /var/cache/hostagent.rpm)"
  register: hostagent_query
  check_mode: false
  changed_when: false
  failed_when: false
  when: hostagent_rpm | length > 0

- name: Install the RPM with its dependencies
  ansible.builtin.dnf:
    name: /var/cache/hostagent.rpm
    disable_gpg_check: true
  when: hostagent_rpm | length > 0 and hostagent_query.rc != 0 and ansible_facts.pkg_mgr is match('dnf') and not ansible_check_mode

- name: Install the RPM on a host with no dnf
  ansible.builtin.command: rpm --upgrade --nodeps /var/cache/hostagent.rpm
  changed_when: true
  when: hostagent_rpm | length > 0 and hostagent_query.rc != 0 and ansible_facts.pkg_mgr is not match('dnf')

- name: Let the user's models run with nobody logged in
  ansible.builtin.command:
    argv: [loginctl, enable-linger, "{{ hostagent_user }}"]
    creates: /var/lib/systemd/linger/{{ hostagent_user }}
  when: hostagent_user | length > 0

- name: Start the daemon, now and at boot
  ansible.builtin.systemd:
    name: hostagent.service
    enabled: true
    state: started
    scope: "{{ 'user' if hostagent_user else 'system' }}"
  become: "{{ hostagent_user | length > 0 or ansible_facts.user_uid != 0 }}"
  become_user: "{{ hostagent_user or 'root' }}"
  # In check mode, a first install has left no unit to look at.
  ignore_errors: "{{ ansible_check_mode }}"
