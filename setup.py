"""Ships the patches, the overlay, their tests and their docs inside the flexfork package."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithSeries(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        data = Path(self.build_lib, "flexfork", "data")
        shutil.rmtree(data, ignore_errors=True)
        # The tool's own tests need a checkout.
        ignore = shutil.ignore_patterns("__pycache__", "tools")
        for folder in ("patches", "torch_overlay", "test", "docs", "records"):
            shutil.copytree(
                Path(__file__).parent / folder, data / folder, ignore=ignore
            )


setup(cmdclass={"build_py": BuildWithSeries})
