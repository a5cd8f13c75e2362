# The hook is the script that CI runs, with the tools of the same environment.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy, import order and docs
        entry: ci_scripts/lint.sh
        language: script
        pass_filenames: false
        files: \.(py|md|toml|yml)$
