---
features:
  - |
    On a controller, ``doctor`` checks the scheduler's filter and weigher and
    the API's validators, and asks for no compute driver.
  - |
    ``doctor`` is quicker. It imports Nova and lists the initramfs again only
    after their files have changed, and keeps those results in
    ``~/.cache/nova-serials``.
