"""An image's record, its pixels, and its spans in a batch."""

import io
import pickle

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from models.errors import UserError
from models.images import Image, ImageSpan
from rlhf.runs.stored_batch import restored_batch, stored_batch
from tests.tiny_vision import png, tiny_image
from workers.batch import Batch


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(content):
    return np.asarray(Image.of(content).open())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_turned_photo_is_upright(kind):
    stored = PIL.Image.open(io.BytesIO(png(48, 32)))
    for orientation in range(1, 9):
        (exif := PIL.Image.Exif())[0x0112] = orientation
        image = Image.of(content := saved(stored, kind, exif=exif))
        expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
        assert (image.width, image.height) == image.open().size == ((32, 48) if orientation > 4 else (48, 32))
        assert np.array_equal(image.open(), expected) and not image.open().getexif()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_photo_with_malformed_exif_is_loaded():
    plain = PIL.Image.new("RGB", (6, 4), "red")
    for kind in "JPEG", "PNG", "WEBP":
        for exif in b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f":
            assert pixels(saved(plain, kind, exif=exif)).shape == (4, 6, 3)


def test_transparency_palettes_and_deep_greys_look_as_in_a_viewer():
    palette = PIL.Image.fromarray(np.array([[0, 1]], np.uint8), "P")
    palette.putpalette([0, 0, 0, 255, 0, 0])
    black_and_red = PIL.Image.fromarray(np.array([[[0, 0, 0], [255, 0, 0]]], np.uint8))
    alpha = PIL.Image.fromarray(np.array([[[0, 9, 0, 0], [255, 0, 0, 255]]], np.uint8))
    for content in (
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
        saved(black_and_red, transparency=(0, 0, 0)),
        saved(alpha),
    ):
        assert pixels(content).tolist() == [[[255, 255, 255], [255, 0, 0]]]
    assert pixels(saved(PIL.Image.new("LA", (1, 1), (0, 51)))).tolist() == [[[204] * 3]]
    deep = PIL.Image.fromarray(np.array([[0, 32896, 65535]], np.uint16))
    assert pixels(saved(deep))[0, :, 0].tolist() == [0, 128, 255]


def test_the_hash_tells_shapes_and_options_apart():
    wide, tall = (saved(PIL.Image.frombytes("L", size, bytes(range(24)))) for size in [(6, 4), (4, 6)])
    assert len({Image.of(wide), Image.of(tall), Image.of(wide, {"max_pixels": 9}), Image.of(wide)}) == 3


def test_broken_and_enormous_files_are_refused():
    whole, photo = png(64, 64), saved(PIL.Image.open(io.BytesIO(png(64, 64))), "JPEG")
    for content in b"", b"%!PS-Adobe-3.0 EPSF-3.0\n", whole[: len(whole) // 2], photo[: len(photo) // 2]:
        with pytest.raises(UserError):
            Image.of(content)
    for side in 9000, 60_000:  # only a header, so nothing can have been decoded
        with pytest.raises(UserError, match=r"data\.max_image_pixels"):
            Image.of(b"P6 %d %d 255 " % (side, side))


def test_a_file_that_changes_or_goes_is_named(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(4, 4))
    image = Image.of(path.read_bytes(), path=path)
    sent = pickle.dumps(image)
    for change in lambda: path.write_bytes(png(4, 4, seed=1)), path.unlink:
        change()
        with pytest.raises(UserError, match=r"a\.png"):
            image.read()
    assert pickle.loads(sent).read() == png(4, 4)  # as on a worker that cannot see the folder


def rows_of(batch):
    """Each whole sequence, with its spans."""
    rows = []
    for row, (group, ids) in enumerate(
        zip(batch.group.tolist(), batch.split(batch.response_ids), strict=True)
    ):
        prompt = batch.prompts()[group].tolist()
        spans = list(batch.prompt_images[group]) if batch.prompt_images else []
        spans += [x._replace(start=x.start + len(prompt)) for x in (batch.response_images or [()] * 9)[row]]
        rows.append((prompt + ids.tolist(), tuple(spans)))
    return rows


def test_a_batch_shares_only_equal_images_and_keeps_each_with_its_row():
    one, other = tiny_image(8, 8), tiny_image(8, 8, seed=1)
    ids = [1, 9, 9, 2, 9, 9, 3]
    spans = [(ImageSpan(one, 1, 2), ImageSpan(each, 4, 2)) for each in (one, other)]
    ending = [1, 9, 9], spans[0][:1]
    rows = [(ids, spans[0]), (ids, spans[1]), ([4, 5], ()), ending, ending]
    groups = [rows[:2], rows[2:3], rows[3:]]
    batch = Batch.sharing_prefixes(
        [[x for x, _ in each] for each in groups], images=[[x for _, x in each] for each in groups]
    )
    assert batch.prompt_lengths.tolist() == [4, 1, 1]
    assert rows_of(batch) == rows_of(pickle.loads(pickle.dumps(batch))) == rows
    assert rows_of(restored_batch(stored_batch(batch))) == rows
    assert rows_of(batch.select([4, 1])) == [rows[4], rows[1]]
    text = batch.select([2])
    assert not text.images
    assert rows_of(Batch.concatenate([text, batch, text])) == [rows[2], *rows, rows[2]]


def test_many_samples_of_an_image_take_the_memory_of_one():
    content = png(200, 200)
    spans = [(ImageSpan(Image.of(bytes(bytearray(content))), 0, 1),) for _ in range(8)]
    batch = Batch.of([[9]] * 8, [[1]] * 64, np.arange(64) // 8).with_images(spans)
    sent = pickle.dumps(batch)
    assert len(sent) < 1.1 * len(content)
    first, second = pickle.loads(sent), pickle.loads(sent)
    assert first.prompt_images[0][0].image is second.prompt_images[7][0].image
