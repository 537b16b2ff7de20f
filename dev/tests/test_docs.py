"""The manual says what the programs do."""

import importlib.util
import re

from support import ROOT, ProgramTest, build

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


class Docs(ProgramTest):
    def test_the_tutorial_shows_what_its_program_prints(self):
        spec = importlib.util.spec_from_file_location("refresh", ROOT / "dev/tutorial/refresh.py")
        refresh = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(refresh)
        page, output = refresh.PAGE.read_text(), self.run_program(build("dev/tutorial/walk.c")).stdout
        self.assertEqual(page, refresh.refreshed(page, output), "run make tutorial")
        for name, path, line in re.findall(r"\[`(\w+)`\]\(\.\./(\S+)#L(\d+)\)", page):
            self.assertIn(f"{name}(", (ROOT / path).read_text().splitlines()[int(line) - 1])

    def test_every_link_leads_somewhere(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]*))?\)", page.read_text()):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page.name}: {path}")
                if anchor and target.suffix == ".md":
                    self.assertIn(anchor, anchors(target), f"{page.name}: {path}")
