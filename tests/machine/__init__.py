"""The real parts that tests run against: programs, models, container images and a virtual machine."""
