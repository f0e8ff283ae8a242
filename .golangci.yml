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
          files: ["**/watchproxy/**", "**/lease/**", "**/discovery/**", "**/internal/**", "!**/caddymodule/internal/site/**", "!**/caddymodule/internal/cli/*.go"]
          deny:
            - pkg: github.com/caddyserver
              desc: only the root package, xcaddy, caddymodule and its site and cli packages may import Caddy
        services-are-below-the-glue:
          files: ["**/watchproxy/**", "**/lease/**", "**/discovery/**", "**/internal/**", "!**/caddymodule/**"]
          deny:
            - pkg: github.com/caddyetcd/caddy-etcd/caddymodule
              desc: imports run downward only
        the-glues-parts-are-below-it:
          files: ["**/caddymodule/internal/**"]
          deny:
            - pkg: github.com/caddyetcd/caddy-etcd/caddymodule$
              desc: imports run downward only
        no-stage-imports-another:
          files: ["**/caddymodule/internal/call/stage/**", "!$test"]
          deny:
            - pkg: github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage
              desc: a stage knows only the next handler; call/pipeline composes the stages
            - pkg: github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/pipeline
              desc: imports run downward only
        the-watch-service-is-below-the-others:
          files: ["**/watchproxy/**", "**/internal/**", "!**/caddymodule/**"]
          deny:
            - pkg: github.com/caddyetcd/caddy-etcd/lease
              desc: imports run downward only
            - pkg: github.com/caddyetcd/caddy-etcd/discovery
              desc: imports run downward only
        internal-is-the-bottom:
          files: ["**/internal/**", "!**/caddymodule/**", "!**/watchproxy/**"]
          deny:
            - pkg: github.com/caddyetcd/caddy-etcd/watchproxy
              desc: imports run downward only
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
