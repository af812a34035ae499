"""Empty XDG folders, so that `hostagent --user` sees nothing of this machine's."""

import shutil

FOLDERS = {"XDG_CONFIG_HOME": "c", "XDG_STATE_HOME": "s", "XDG_RUNTIME_DIR": "r"}


def empty_folders(root, set_variable):
    """Gives the configuration folder."""
    for variable, name in FOLDERS.items():
        shutil.rmtree(root / name, ignore_errors=True)
        (root / name).mkdir()
        set_variable(variable, str(root / name))
    (configuration := root / "c/hostagent").mkdir()
    return configuration
