from hostagent.host.selinux import denials_in

LINE = (
    'type=AVC msg=audit({}.5:9): avc:  denied  {{ {} }} for  pid={} comm="x" path="{}" dev="tmpfs" ino=4 '
    "scontext=system_u:system_r:{}:s0 tcontext=system_u:object_r:var_run_t:s0 permissive={}\n"
)


def test_only_denials_of_this_run_that_concern_it_are_quoted_and_real_blocks_come_first():
    log = [
        (100, "read", 1, "/before", "container_t", 0),
        (200, "write", 2, "/logged", "container_t", 1),
        (201, "read", 3, "/var/www", "httpd_t", 0),
        (202, "mounton", 4, "/run/a.sock", "init_t", 0),
        (203, "mounton", 5, "/run/a.sock", "init_t", 0),
    ]
    first, second = denials_in("".join(LINE.format(*entry) for entry in log), began=150)
    assert first.message.startswith('SELinux denied { mounton } for comm="x" path="/run/a.sock" scontext=')
    assert "/logged" in second.message
