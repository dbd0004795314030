import pytest

from popcnn.vision.folders import find_images, image_names


def test_folders_are_searched_in_order_without_hidden_files(tmp_path):
    for name in ("b.JPG", "a.png", "notes.txt", "._a.png", "sub/c.jpeg", ".cache/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = [path.name for path in find_images(tmp_path, pytest.fail)]
    assert found == ["a.png", "b.JPG", "c.jpeg"]


def test_a_large_folder_is_sorted_on_disk_in_the_same_order(tmp_path, monkeypatch):
    names = ["B.png", "a.png", "z.png", "é.png", "\udcff.png", "\uffee.png", "😀.png", "a/a.png"]
    (tmp_path / "a").mkdir()
    for name in names[::-1]:
        (tmp_path / name).touch()
    for most in (100, 2):
        monkeypatch.setattr("popcnn.vision.folders._SORTED_IN_MEMORY", most)
        assert list(find_images(tmp_path, pytest.fail)) == [tmp_path / name for name in names]


@pytest.fixture
def listed(tmp_path):
    def listed(files, links, skipped=None):
        """The names under `root`, and the errors."""
        for name in [*files, *links]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if name in links:
                (tmp_path / name).symlink_to(tmp_path / links[name])
            else:
                (tmp_path / name).touch()
        errors, root = [], tmp_path / "root"
        names = image_names(root, errors.append, skipped and tmp_path / skipped)
        return [name.removeprefix(f"{root}/") for name in names], errors

    return listed


def test_linked_folders_are_followed(listed):
    files = ["disk/a.png", "disk/sub/b.png", "root/.store/c/c.png", "drawn/d.png"]
    links = {"root/x": "disk", "root/y.png": "root/.store/c", "root/z": "drawn"}
    assert listed(files, links, "drawn") == (["x/a.png", "x/sub/b.png", "y.png/c.png"], [])


def test_a_folder_is_listed_once_and_under_its_own_name_if_it_has_one(listed):
    files = ["root/real/a.png", "disk/b.png", "disk/sub/c.png"]
    links = {"root/latest": "root/real", "root/real/back": "root", "disk/sub/up": "disk"}
    links |= {"root/x": "disk/sub", "root/y": "disk"}
    assert listed(files, links) == (["real/a.png", "x/c.png", "x/up/b.png"], [])


def test_links_that_fork_at_every_level_are_followed_once(listed):
    levels = ["root", *(f"level{number}" for number in range(30))]
    links = {f"{levels[i]}/{name}": levels[i + 1] for i in range(30) for name in "ab"}
    assert listed(["level29/x.png"], links) == (["a/" * 30 + "x.png"], [])


@pytest.mark.parametrize("target", [".", "unmounted", "root/link"])
def test_a_link_that_is_not_followed_is_reported(listed, target):
    links = {"root/link": target, "root/notes.txt": "gone"}
    names, (error,) = listed(["root/a.png", "other/b.png"], links)
    assert names == ["a.png"]
    assert "root/link" in error
