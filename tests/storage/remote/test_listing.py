"""A pattern names the same files, in the same order, in a bucket as on a disk."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.errors import SourceNotFoundError
from stoker.storage.locate import locate

NAMES = [
    *("z.tar", "a.tar", "a-1.tar", "[1].tar", "1.tar", ".hidden.tar", "ä.tar"),
    *("a/2.tar", "a/10.tar", "a/b/3.tar", "a/.b/4.tar", "a-b/5.tar", "a b/6.txt", "ab/a/7.tar"),
]
PATTERNS = [
    *("", "a", "a/", "*.tar", "a*", "?.tar", "[1].tar", "[az].tar", ".*", "*/*.tar", "*/a"),
    *("**/*.tar", "a/**", "a/**/?.tar", "{z,a}.tar", "a/{10.tar,b}", "a{,-b}/*"),
]


@pytest.fixture(scope="module")
def tree(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("tree")
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    url = s3_server.upload(folder)
    for marker in ("/", "/a/", "/a/b/"):  # Web consoles write such empty objects for folders.
        s3_server.put(url + marker, b"")
    return folder, url


def described(files):
    return [*files.each_name()], files.sizes.tolist(), files.is_folder


def test_patterns_match_as_they_do_locally(s3, tree):
    remote = {p: described(locate([f"{tree[1]}/{p}"], s3.options)) for p in PATTERNS}
    assert remote == {p: described(locate([f"{tree[0]}/{p}"])) for p in PATTERNS}


def test_a_list_of_folders_leaves_out_hidden_files(s3, tree):
    for root in tree:
        names = locate([f"{root}/a", f"{root}/a/.b"], s3.options).each_name()
        assert [*names] == ["10.tar", "2.tar", "b/3.tar", ".b/4.tar"]


@pytest.mark.parametrize("query", ["sv=2024&sig=hush", "X-Amz-Signature=hush"])
def test_a_signature_in_a_buckets_url_is_refused_without_quoting_it(s3, tree, query):
    with pytest.raises(ValueError, match="in storage_options") as caught:
        locate([f"{tree[1]}/a.tar?{query}"], s3.options)
    assert "hush" not in str(caught.value)


def test_the_error_for_a_missing_object_suggests_a_similar_name(s3, tree):
    with pytest.raises(SourceNotFoundError, match=r"a-2\.tar\. Did you mean .*/a-1\.tar"):
        locate([f"{tree[1]}/a-{{1..2}}.tar"], s3.options)


def test_long_listings_are_paged_and_resume_after_a_failure(s3):
    url, count = s3.folder(), 1010
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: s3.put(f"{url}/part-{n:04}.tar", b"x"), range(count)))
    names = [f"part-{n:04}.tar" for n in range(count)]
    faults = iter([None, "cut", "503"])
    s3.fault = lambda seen: next(faults, None)
    assert [*locate([f"{url}/"], s3.options).each_name()] == names
    assert len(s3.log) == 4
    s3.log.clear()
    assert [*locate([f"{url}/part-{{1009..0000}}.tar"], s3.options).each_name()] == names[::-1]
    assert len(s3.log) == 2
