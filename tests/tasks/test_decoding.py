import bz2
import gzip
import lzma
import random
import struct

import pytest

from tasks.data.corpus import text_files
from tasks.data.decoding import NotText, read_text

TEXTS = {
    "cp1252": "café",
    "shift_jis": "日本語のテキスト、ﾃｽﾄ!?",
    "gbk": "中文",
    "cp1251": "Привет, мир",
    "euc_kr": "한국어 텍스트",
}
ASCII = "0123456789abcde\n"


def read(folder, raw, encoding=None, name="a.txt"):
    (folder / name).write_bytes(raw)
    return "".join(read_text("data.path", folder / name, encoding))


@pytest.mark.parametrize("lines_before", [0, 1, 80_000])
@pytest.mark.parametrize("encoding", TEXTS)
def test_a_legacy_encoding_is_never_guessed_and_never_applied_to_unicode(tmp_path, encoding, lines_before):
    text = ASCII * lines_before + TEXTS[encoding]
    with pytest.raises(ValueError, match=f"line {lines_before + 1}, is not valid utf-8.*data.encoding"):
        read(tmp_path, text.encode(encoding))
    for saved_as in (encoding, "utf-8", "utf-8-sig", "utf-16"):
        assert read(tmp_path, text.encode(saved_as), encoding) == text


@pytest.mark.parametrize("offset", range(3))
def test_a_large_utf8_file_is_recognized_wherever_its_sample_ends(tmp_path, offset):
    text = "a" * offset + "日本語" * 70_000
    assert read(tmp_path, text.encode(), "cp1252") == text


def test_random_short_texts_survive_every_unicode_form(tmp_path):
    draw = random.Random(0)
    for _ in range(60):
        text = "".join(draw.choices("abcdefgh ,1\né", k=draw.randint(1, 30)))
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
        saved = text.replace("\n", draw.choice(["\n", "\r\n", "\r"])).encode(encoding)
        assert read(tmp_path, saved, draw.choice([None, "cp1252"])) == text, encoding


@pytest.mark.parametrize("vocabulary", [65, 5000, 50257])
def test_token_ids_are_not_taken_for_utf16(tmp_path, vocabulary):
    tokens = [0, 0, *random.Random(0).choices(range(vocabulary), k=1998)]
    with pytest.raises(NotText):
        read(tmp_path, struct.pack("<2000H", *tokens))


def test_utf8_that_starts_like_an_image_is_still_utf8(tmp_path):
    assert read(tmp_path, "GIF89a, café".encode(), "cp1252") == "GIF89a, café"


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_recognized_by_content(tmp_path, compress, name):
    assert read(tmp_path, compress("café\n".encode("utf-16")), name=name) == "café\n"


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_truncated_archive_is_refused(tmp_path, compress):
    with pytest.raises(ValueError, match=r"^data.path: .*a.txt.*damaged") as refusal:
        read(tmp_path, compress(ASCII.encode())[:-5])
    assert not isinstance(refusal.value, NotText)


def test_an_archive_beside_its_contents_is_read_only_when_asked_for(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(ASCII)
    (tmp_path / "a.txt.xz").write_bytes(lzma.compress(ASCII.encode()))
    assert text_files("data.path", tmp_path, "*") == [tmp_path / "a.txt"]
    assert "skipped 1 archive(s)" in caplog.text
    assert text_files("data.path", tmp_path, "*.xz") == [tmp_path / "a.txt.xz"]
