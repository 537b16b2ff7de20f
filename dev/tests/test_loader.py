"""The loader's threads, under the sanitizers."""

from support import SANITIZERS, ProgramTest, build, slow
from test_c import c_tests


@c_tests("test_loader.c", f"{SANITIZERS} -DESM2_PLAIN")
class Loader(ProgramTest):
    @slow
    def test_no_races(self):
        self.run_program(build("dev/tests/test_loader.c", "-O1 -fsanitize=thread -DESM2_PLAIN"))
