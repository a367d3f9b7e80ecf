"""A headless Firefox that reaches nothing but loopback."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest
from mock_http import refusing_url
from selenium import webdriver

ENVIRONMENT = Path(sys.prefix).with_name("browser")

# The driver itself turns off updates, studies, safe browsing and the checks for a captive portal.
PREFERENCES = {
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.unified": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,  # nor DNS over HTTPS
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
}


@contextlib.contextmanager
def firefox(preferences=None):
    if not ENVIRONMENT.is_dir():
        pytest.skip("needs environments/browser.yml, which ./run test installs on x86-64")
    with tempfile.TemporaryDirectory() as home, refusing_url() as dead_end:
        options = webdriver.FirefoxOptions()
        options.binary_location = str(ENVIRONMENT / "bin/FirefoxApp/firefox")
        options.add_argument("-headless")
        options.enable_bidi = True  # for viewports narrower than a window can be
        # Loopback goes past a proxy. Whatever else is tried ends there.
        proxy = dead_end.removeprefix("http://")
        options.proxy = webdriver.Proxy({"proxyType": "manual", "httpProxy": proxy, "sslProxy": proxy})
        for name, value in (PREFERENCES | (preferences or {})).items():
            options.set_preference(name, value)
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "TMPDIR": home,
            "LD_LIBRARY_PATH": str(ENVIRONMENT / "lib"),
            "DBUS_SESSION_BUS_ADDRESS": "disabled:",
            "DBUS_SYSTEM_BUS_ADDRESS": "disabled:",
            "MOZ_CRASHREPORTER_DISABLE": "1",
            "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1",  # or the driver's stand-in for that service is ignored
        }
        # With the driver's path given, Selenium does not run its manager, which downloads and reports usage.
        service = webdriver.FirefoxService(str(ENVIRONMENT / "bin/geckodriver"), env=environment)
        with webdriver.Firefox(options, service) as driver:
            yield driver
