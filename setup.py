import os

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "zero1_optim.pth"


class BuildWithPth(build_py):
    """Puts the .pth file at the top of site-packages, for which setuptools has no option."""

    def run(self):
        super().run()
        # An editable wheel takes nothing from the build.
        editable = getattr(self, "editable_mode", False)
        folder = self.get_finalized_command("install").install_lib if editable else self.build_lib
        self.copy_file(PTH, os.path.join(folder, PTH))


setup(cmdclass={"build_py": BuildWithPth})
