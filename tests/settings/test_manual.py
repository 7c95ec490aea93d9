import re

from docs.generate import HERE, SECTIONS, pages
from toolbus_schemas.settings import Settings


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python -m docs.generate`."


def test_every_settings_class_is_listed():
    def below(base):
        return [found for child in base.__subclasses__() for found in (child, *below(child))]

    listed = {field for role in SECTIONS.values() for field in role.model_fields}
    own = [role for role in below(Settings) if role.__module__.startswith("toolbus")]
    assert {field for role in own for field in role.model_fields} == listed

    packages = [HERE.parent / name for name in ("toolbus", "schemas", "executor", "consumers")]
    sources = "".join(file.read_text() for package in packages for file in package.rglob("*.py"))
    assert set(re.findall(r"^class (\w+Settings)\(", sources, re.MULTILINE)) == {
        role.__name__ for role in own
    }


def test_operations_and_deploy_name_only_real_settings():
    files = [
        HERE / "operations.md",
        *(file for file in (HERE.parent / "deploy").rglob("*") if file.is_file()),
    ]
    named = {name for file in files for name in re.findall(r"TOOLBUS_[A-Z_]+", file.read_text())}
    assert named <= set(re.findall(r"TOOLBUS_[A-Z_]+", pages()[HERE / "settings.md"]))
