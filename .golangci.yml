version: "2"

run:
  build-tags: [interop]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - intrange
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        only-the-glue-imports-caddy:
          files: ["**/watchproxy/**", "**/lease/**", "**/discovery/**", "**/internal/**"]
          deny:
            - pkg: github.com/caddyserver
              desc: only caddymodule, xcaddy and the root package may import Caddy
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
