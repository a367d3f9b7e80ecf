# The browser that tests the chat page. Not in test.yml, as conda-forge has Firefox for x86-64 but not for Arm.
name: dunlin-browser
channels:
  - conda-forge
dependencies:
  - firefox >=140
  - geckodriver >=0.36
  # Firefox is Mozilla's own build, which expects these from the system.
  - gtk3
  - alsa-lib
  - dbus
