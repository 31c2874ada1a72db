"""Runs .ci/module-cycles on small crates."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("module-cycles")
# `a` depends on `b`, so any dependency of `b` on `a` closes a cycle.
A_USES_B = {
    "lib.rs": "mod a; mod b;",
    "a.rs": "use crate::b::B; pub struct A(B); pub enum Kind { One } pub fn make() {}",
}
CYCLE_OF_A_AND_B = ["src/a.rs -> src/b.rs -> src/a.rs"]


def run(directory: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(SCRIPT), *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)


def check(crate: Path, files: dict[str, str]) -> subprocess.CompletedProcess[str]:
    for name, source in files.items():
        file = crate / "src" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    (crate / "Cargo.toml").touch()
    return run(crate, ".")


def cycles(crate: Path, files: dict[str, str]) -> list[str]:
    result = check(crate, files)
    prefix = "import cycle: "
    lines = result.stdout.splitlines()
    found = [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
    assert (result.returncode, result.stderr) == (1 if found else 0, "")
    return found


def test_a_cycle_fails_and_is_printed_with_its_lines(tmp_path: Path) -> None:
    result = check(tmp_path, A_USES_B | {"b.rs": "pub struct B;\n/*\n*/\nuse crate::a::A;"})
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "import cycle: src/a.rs -> src/b.rs -> src/a.rs",
        "  src/a.rs:1 uses crate::b::B from src/b.rs",
        "  src/b.rs:4 uses crate::a::A from src/a.rs",
    ]


def test_every_form_of_path_counts(tmp_path: Path) -> None:
    for source in [
        "use super::a::A;",
        "use crate::{a::{Kind as Other}, b};",
        "use crate::a::{self}; fn f() { a::make() }",
        "use crate::a as other; fn f(_: other::A) {}",
        "use crate::a::*; fn f() { make() }",
        "use crate::a::Kind::*;",
        "pub use crate::a::A;",
        "fn f() { crate::a::Kind::One; }",
        "fn f() { 0..super::a::make() }",
        "fn f<'a>(_: &'a str) -> char { crate::a::make(); '\"' }",
        "mod inner { use super::super::a::A; }",
        "macro_rules! m { () => { $crate::a::make() } }",
        "#[cfg(test)] mod tests { fn f() {} } use crate::a::A;",
        "struct S { #[cfg(test)] x: u8, y: crate::a::A }",
        "#[cfg(not(test))] use crate::a::A;",
    ]:
        files = A_USES_B | {"b.rs": f"pub struct B; {source}"}
        assert cycles(tmp_path, files) == CYCLE_OF_A_AND_B, source


def test_tests_comments_strings_and_other_crates_do_not_count(tmp_path: Path) -> None:
    for source in [
        "",
        "#[cfg(test)] mod tests { use crate::a::A; }",
        "#[cfg(test)] #[allow(unused)] pub(crate) mod in_another_file;",
        "#[cfg(test)] impl<X, Y> T for S<X, Y> { fn f(_: crate::a::A) {} }",
        "/// See [`crate::a::A`].\n/* /* nested */ crate::a::A */",
        'const S: [&str; 2] = ["\\" crate::a::A", r#"" crate::a::A "#];',
        "use other::a::A; fn f(_: A) {}",
        "use crate::a::*; struct A; fn f(make: A) { make.make() }",
        "pub(in crate::a) struct C;",
    ]:
        assert cycles(tmp_path, A_USES_B | {"b.rs": f"pub struct B; {source}"}) == [], source


def test_a_reexport_leads_to_the_defining_file(tmp_path: Path) -> None:
    for reexports in ["pub use {a::A, b::B};", "pub use a::*; pub use b::*;"]:
        files = {
            "lib.rs": f"mod a; mod b; {reexports}",
            "a.rs": "use crate::B; pub struct A(B);",
            "b.rs": "use crate::*; pub struct B;",
        }
        assert cycles(tmp_path, files) == []
        files["b.rs"] += "fn f(_: A) {}"
        assert cycles(tmp_path, files) == CYCLE_OF_A_AND_B


def test_an_item_that_a_macro_defines_belongs_to_its_file(tmp_path: Path) -> None:
    files = {
        "lib.rs": "mod a; mod b; pub use a::A;",
        "a.rs": "use crate::b::B; define!(A);",
        "b.rs": "use crate::A; define!(B);",
    }
    assert cycles(tmp_path, files) == CYCLE_OF_A_AND_B


def test_a_function_may_have_the_name_of_its_module(tmp_path: Path) -> None:
    files = {
        "lib.rs": "mod a; mod b; pub use a::a;",
        "a.rs": "pub fn a() { crate::b::b() }",
        "b.rs": "pub fn b() { crate::a() }",
    }
    assert cycles(tmp_path, files) == CYCLE_OF_A_AND_B


def test_directories_can_form_a_cycle_although_their_files_do_not(tmp_path: Path) -> None:
    files = {
        "lib.rs": "mod a; mod b;",
        "a/mod.rs": "mod high; mod low; pub use low::Low;",
        "a/high.rs": "use crate::b::inner::Middle;",
        "a/low.rs": "pub struct Low;",
        "b.rs": "pub mod inner;",
        "b/inner.rs": "pub struct Middle(crate::a::Low);",
    }
    assert cycles(tmp_path, files) == ["src/a -> src/b -> src/a"]


def test_a_parent_and_its_child_can_form_a_cycle(tmp_path: Path) -> None:
    files = {
        "lib.rs": "mod a; pub use a::A; pub struct Root;",
        "a.rs": "pub struct A(super::Root);",
    }
    assert cycles(tmp_path, files) == []
    files["lib.rs"] += "fn f(_: A) {}"
    assert cycles(tmp_path, files) == ["src/a.rs -> src/lib.rs -> src/a.rs"]


def test_a_long_cycle_is_printed_once(tmp_path: Path) -> None:
    files = A_USES_B | {
        "lib.rs": "mod a; mod b; mod c;",
        "b.rs": "pub struct B(crate::c::C);",
        "c.rs": "pub struct C(crate::a::A);",
    }
    assert cycles(tmp_path, files) == ["src/a.rs -> src/b.rs -> src/c.rs -> src/a.rs"]


def test_source_that_cannot_be_checked_is_an_error(tmp_path: Path) -> None:
    for result, message in [
        (run(tmp_path), "usage"),
        (run(tmp_path, "missing"), "missing contains no crate"),
        (check(tmp_path, {"lib.rs": "mod absent;"}), "the module absent has no file"),
        (check(tmp_path, {"lib.rs": "use a::{b;"}), "cannot parse this import"),
    ]:
        assert result.returncode == 2
        assert message in result.stderr
