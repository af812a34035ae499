# ansible-playbook -i INVENTORY hostagent.host.rolling_upgrade [-e hostagent_profile=NAME]
- name: Upgrade one host at a time to the same image, and stop at the first rollback
  hosts: "{{ hostagent_hosts | default('all') }}"
  serial: 1
  max_fail_percentage: 0
  any_errors_fatal: true
  gather_facts: false
  tasks:
    - name: Try the image, and keep it only if it is no worse
      hostagent.host.upgrade:
        profile: "{{ hostagent_profile | default(omit) }}"
        # The first host decides. If the tag moves after that, the next one refuses.
        digest: "{{ hostvars[ansible_play_hosts_all[0]].hostagent_upgrade.digest | default(omit, true) }}"
      register: hostagent_upgrade
