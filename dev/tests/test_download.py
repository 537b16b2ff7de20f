"""dev/download_uniref.sh, against a server on this machine that is laid out like UniProt's, and misbehaves."""

import gzip
import hashlib
import os
import resource
import shutil
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import ROOT, ProgramTest, as_fasta, flip_byte, need, random_proteins

UNIREF50 = "/uniref/uniref50/uniref50.fasta.gz"
UNIREF90 = "/uniref/uniref90/uniref90.fasta.gz"
IDMAPPING = "/knowledgebase/idmapping/idmapping_selected.tab.gz"
DIRECT = {"no_proxy": "*", "NO_PROXY": "*"}


def metalink(release, files):
    entries = "".join(
        f'    <file name="{name}">\n      <size>{len(data)}</size>\n      <verification>\n'
        f'        <hash type="md5">{hashlib.md5(data).hexdigest()}</hash>\n      </verification>\n    </file>\n'
        for name, data in files.items()
    )
    return f'<metalink version="3.0">\n  <version>{release}</version>\n  <files>\n{entries}  </files>\n</metalink>'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, data = self.server, self.server.files.get(self.path)
        if data is None:
            self.send_error(404)
            return
        first = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.resumes else 0
        self.send_response(206 if first else 200)
        if first:
            self.send_header("Content-Range", f"bytes {first}-{len(data) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(data) - first))
        self.end_headers()
        if self.path.endswith(".gz"):
            server.starts.append(first)
            count = server.cuts.pop(0) if server.cuts else len(data)
            server.before_sending()
            self.wfile.write(data[first : first + count])
            server.after_sending()
        else:
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.resumes = {}, True
        self.cuts = []  # the coming transfers break after so many bytes
        self.starts = []  # where each transfer began
        self.before_sending = self.after_sending = lambda: None

    def publish(self, release, paths=(UNIREF50, UNIREF90, IDMAPPING)):
        for path in paths:
            folder, name = path.rsplit("/", 1)
            text = as_fasta(random_proteins(1000, seed=release + name))
            self.files[path] = data = gzip.compress(text.encode(), mtime=0)
            listed = {"README": b"before", name: data, f"HUMAN_9606_{name}": b"after"}
            self.files[f"{folder}/RELEASE.metalink"] = metalink(release, listed).encode()

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class Download(ProgramTest):
    def setUp(self):
        super().setUp()
        need(shutil.which("curl"), "curl")
        self.server = Server()
        self.server.publish("2024_01")
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        self.out = self.dir / "my data"

    def command(self, *words):
        """Always with our mirror: no test may reach the real server."""
        mirror = f"http://127.0.0.1:{self.server.server_port}/"
        return [ROOT / "dev/download_uniref.sh", "--mirror", mirror, "--out=my data", "--wait", "0", *words]

    def download(self, *words, **options):
        return self.run_program(*self.command("--tries", 2, *words), env=DIRECT, timeout=60, **options)

    def assert_fails(self, words, message, **options):
        self.assertRegex(self.download(*words.split(), status=1, **options).stderr.splitlines()[-1], message)

    def assert_has(self, *paths):
        """These files as the server has them now, and nothing else that could pass for data."""
        found = {path.name: path.read_bytes() for path in self.out.glob("*.gz")}
        self.assertTrue(found == {path.rsplit("/")[-1]: self.server.files[path] for path in paths}, list(found))

    def interrupt(self):
        self.server.cuts = [5000, 0, 0]
        self.assert_fails("uniref50", "stuck at byte 5000 .* resume")
        self.assert_has()
        self.server.starts.clear()

    def test_from_download_to_shards(self):
        printed = self.download("uniref50", "uniref90", "idmapping").stdout.splitlines()
        self.assert_has(UNIREF50, UNIREF90, IDMAPPING)
        self.assertEqual(len(printed), 3)
        self.assertIn("2024_01", (self.out / "uniref50.fasta.gz.release").read_text())
        self.run_program(ROOT / "prepro_uniref", "--fasta", printed[0])

    def test_broken_connections_are_resumed_as_long_as_they_gain(self):
        self.server.cuts = [1000, 0, 2000, 0, 3000]
        self.download("uniref50")
        self.assertEqual(self.server.starts, [0, 1000, 1000, 3000, 3000, 6000])
        self.assert_has(UNIREF50)

    def test_the_same_command_resumes(self):
        self.interrupt()
        self.download("uniref50")
        self.assertEqual(self.server.starts, [5000])
        self.assert_has(UNIREF50)

    def test_a_server_that_cannot_resume(self):
        self.interrupt()
        self.server.resumes, self.server.cuts = False, [3000] * 50
        self.assert_fails("uniref50", "stuck")
        self.server.cuts = []
        self.download("uniref50")
        self.assert_has(UNIREF50)

    def test_a_finished_file_needs_no_server_but_is_checked(self):
        self.download("uniref50")
        self.server.files.clear()
        self.download("uniref50")
        flip_byte(self.out / "uniref50.fasta.gz", 100)
        self.assert_fails("uniref50", "has changed .* remove it")

    def test_damage_on_the_way_is_discarded(self):
        good = self.server.files[UNIREF50]
        for bad in [good[:-1] + b"?", good + b"more"]:
            self.server.files[UNIREF50] = bad
            self.assert_fails("uniref50", "wrong checksum")
            self.assertEqual(list(self.out.glob("uniref*")), [])

    def test_a_new_release_between_two_runs_starts_over(self):
        self.interrupt()
        self.server.publish("2024_02")
        self.download("uniref50")
        self.assertEqual(self.server.starts, [0])
        self.assert_has(UNIREF50)
        self.assertEqual(list(self.out.glob("*.partial")), [])

    def test_a_new_release_between_two_halves_is_not_spliced(self):
        self.server.cuts, self.server.before_sending = [5000], lambda: self.server.publish("2024_02")
        self.assert_fails("uniref50", "replaced uniref50.fasta.gz of release 2024_01")
        self.assertEqual(self.server.starts, [0])
        self.download("uniref50")
        self.assert_has(UNIREF50)

    def test_a_folder_never_mixes_releases(self):
        self.server.before_sending = lambda: self.server.publish("2024_02", [UNIREF90])
        self.assert_fails("uniref50 uniref90", "replaced uniref90.fasta.gz")
        self.assert_fails("uniref50 uniref90", "release 2024_01, but the server has 2024_02")
        self.assert_fails("idmapping uniref90", "between releases 2024_01 and 2024_02")
        self.assert_has(UNIREF50)
        self.assertEqual(self.server.starts, [0])

    def test_the_users_own_file_is_adopted_or_left_alone(self):
        self.out.mkdir()
        (self.out / "uniref50.fasta.gz").write_bytes(b"mine")
        self.assert_fails("uniref50", "move it away")
        self.assertEqual((self.out / "uniref50.fasta.gz").read_bytes(), b"mine")
        (self.out / "uniref50.fasta.gz").write_bytes(self.server.files[UNIREF50])
        self.download("uniref50")
        self.assertEqual(self.server.starts, [])

    def test_nothing_is_fetched_without_a_checksum(self):
        for listing in [None, b"<html>Please log in</html>", metalink("2024_01", {"README": b"x"}).encode()]:
            self.server.files["/uniref/uniref90/RELEASE.metalink"] = listing
            self.assert_fails("uniref50 uniref90", "uniref90/RELEASE.metalink gives no checksum")
        self.assertEqual(self.server.starts, [])

    def test_a_full_disk(self):
        def limit():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

        self.assert_fails("uniref50", "make room", preexec_fn=limit)
        self.download("uniref50")
        self.assertEqual(self.server.starts, [0, 8192])
        self.assert_has(UNIREF50)

    def test_a_second_download_is_kept_out_until_the_first_is_killed(self):
        need(shutil.which("flock"), "flock")
        stalled, over = threading.Event(), threading.Event()
        self.server.cuts, self.server.after_sending = [20000], lambda: stalled.set() or over.wait(60)
        options = {"cwd": self.dir, "env": os.environ | DIRECT, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(self.command("uniref50"), start_new_session=True, **options) as first:
            try:
                self.assertTrue(stalled.wait(60))
                self.assert_fails("uniref50", "another download")
            finally:
                os.killpg(first.pid, signal.SIGKILL)
        over.set()
        self.run_program("flock", self.out / ".download.lock", "true", timeout=60)  # until its curl has gone too
        self.assert_has()
        self.download("uniref50")
        self.assert_has(UNIREF50)

    def test_bad_usage(self):
        for words in [[], ["uniref100"], ["uniref50", "--tries", "x"], ["uniref50", "--out"]]:
            self.assert_refused(self.command(*words), "--help", status=2)
        self.assertIn("--mirror", self.download("--help").stdout)
