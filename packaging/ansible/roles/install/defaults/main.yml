# A package's name in your own repository.
hostagent_package: hostagent
# Or an RPM file on the controller.
hostagent_rpm: ""
# Runs the daemon for this user, and not for the system.
hostagent_user: ""
