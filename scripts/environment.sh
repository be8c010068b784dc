# Sourced with `extra` set. Creates .venv in the repository's root if it is missing, activates it,
# and installs the package with that extra if pyproject.toml has changed.
root=$(cd "$(dirname "$0")/.." && pwd)
[ -x "$root/.venv/bin/python" ] || "python$(cat "$root/.python-version")" -m venv "$root/.venv"
PATH=$root/.venv/bin:$PATH

stamp=$root/.venv/installed-$extra.toml
if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    python -m pip install --editable "$root[$extra]" >&2
    cp "$root/pyproject.toml" "$stamp"
fi
