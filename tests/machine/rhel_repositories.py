"""Gives the test machine's real dnf the repositories of RHEL 9, as empty packages with RHEL's names."""

from tests.machine.cache import CHECKOUT

CODEREADY = "codeready-builder-for-rhel-9-x86_64-rpms"
# What each repository provides. As on RHEL 9, `catatonit` is only in CodeReady Builder.
REPOSITORIES = {
    "base": """
        rpm-build git dnf-plugins-core python3.12-devel python3.12-pip systemd-rpm-macros gcc
        pkgconfig(libffi) podman podman-catatonit systemd iproute python3-gobject-base gobject-introspection
    """,
    CODEREADY: "ninja-build pkgconfig(gobject-introspection-1.0) catatonit",
}
SPEC = (
    "Name: {}\nVersion: 1\nRelease: 1\nSummary: -\nLicense: -\nBuildArch: noarch\n{}\n%description\n%files\n"
)


def provide_repositories(machine):
    """The package's copy must be in /srv/rpms, since it says which libraries it needs."""
    needs = machine.run("rpm -qp --requires /srv/rpms/hostagent-*").stdout.splitlines()
    of_the_system = [need for need in needs if need.startswith(("/", "lib", "ld-", "rtld", "python(abi)"))]
    for name, words in REPOSITORIES.items():
        provided = [*words.split(), *of_the_system * (name == "base")]
        machine.write(
            f"/srv/{name}.spec", SPEC.format(name, "\n".join(f"Provides: {each}" for each in provided))
        )
        settings = (
            f"[{name}]\nname={name}\nbaseurl=file:///srv/{name}\ngpgcheck=0\nenabled={int(name == 'base')}\n"
        )
        machine.write(f"/etc/yum.repos.d/{name}.repo", settings)
        machine.run(f"rpmbuild -bb --define '_rpmdir /srv/{name}' /srv/{name}.spec; createrepo_c /srv/{name}")
    macros = (CHECKOUT / "packaging/debian.macros").read_text()
    machine.write("/etc/rpm/macros.rhel", f"{macros}\n%rhel 9\n%python3 /usr/bin/python3\n")
    machine.write("/etc/dnf/vars/releasever", "9\n")
    # Debian ships this plugin turned on, and RHEL leaves it out.
    machine.run("rm /etc/dnf/plugins/local.conf")
    enable = 'test "$1 $2" = "repos --enable" && sed -i s/enabled=0/enabled=1/ /etc/yum.repos.d/$3.repo'
    machine.write("/usr/sbin/subscription-manager", f"#!/bin/sh\n{enable}\n", mode="755")
