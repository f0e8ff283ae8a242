package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	caddyfileBlock = regexp.MustCompile("(?s)```caddyfile\n(.*?)```")
	// siteBlock finds an example that has sites, and leaves the global options to the reader.
	siteBlock  = regexp.MustCompile(`^\S*[.:]\S* \{\n`)
	systemPath = regexp.MustCompile(`/(etc|var)/[\w./-]+`)
)

// caddyfilesIn returns the whole Caddyfiles of a manual, by where they stand.
func caddyfilesIn(manual map[string]string) map[string]string {
	caddyfiles := map[string]string{"Caddyfile.example": manual["Caddyfile.example"]}
	for page, text := range manual {
		for i, match := range caddyfileBlock.FindAllStringSubmatch(text, -1) {
			name, example := fmt.Sprintf("%s %d", page, i+1), strings.TrimSpace(match[1])
			if strings.HasPrefix(example, "{\n") {
				caddyfiles[name] = example
			} else if siteBlock.MatchString(example) {
				caddyfiles[name] = "{\netcd {\nembedded\n}\n}\n" + example
			}
		}
	}
	return caddyfiles
}

// "caddy validate" provisions every module, and neither listens nor dials.
func TestEveryCaddyfileOfTheReleasedManualLoads(t *testing.T) {
	t.Parallel()
	caddy, pair := rig.Binary(t, "caddy"), rig.NewAuthority(t).Issue("proxy")
	caddyfiles := caddyfilesIn(rig.ReleasedFiles(t, "README.md", "Caddyfile.example", "docs"))
	require.GreaterOrEqual(t, len(caddyfiles), 24)
	for name, text := range caddyfiles {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			password := filepath.Join(dir, "password")
			require.NoError(t, os.WriteFile(password, []byte("secret"), 0o600))
			text = systemPath.ReplaceAllStringFunc(text, func(path string) string {
				switch filepath.Ext(path) {
				case ".pem", ".crt":
					return pair.Cert
				case ".key":
					return pair.Key
				}
				return filepath.Join(dir, filepath.Base(path))
			})
			config := filepath.Join(dir, "Caddyfile")
			require.NoError(t, os.WriteFile(config, []byte(text), 0o600))

			cmd := exec.CommandContext(rig.Bounded(t), caddy, "validate", "--config", config)
			cmd.Dir = dir
			cmd.Env = []string{
				"HOME=" + dir, "NAME=node4", "IP=127.0.0.1", "TOKEN=" + strings.Repeat("a", 32),
				"ETCD_PASSWORD=secret", "ETCD_MIRROR_PASSWORD=secret", "ETCD_PROXY_PASSWORD=secret",
			}
			out, err := cmd.CombinedOutput()
			require.NoError(t, err, "%s\n%s", text, out)
		})
	}
}

var goBlock = regexp.MustCompile("(?s)```go\n(import [^\n]*)\n(.*?)```")

// aroundExample declares what the example leaves to its reader.
const aroundExample = `package example

import (
	"context"

	"github.com/caddyserver/caddy/v2"
)

%s

func _(ctx caddy.Context, following context.Context, flags map[string]string) error {
%s
return err
}
`

func TestTheGoExampleOfTheReleasedManualCompiles(t *testing.T) {
	t.Parallel()
	rig.Slow(t)
	example := goBlock.FindStringSubmatch(rig.ReleasedFiles(t, "docs/routing.md")["docs/routing.md"])
	require.NotNil(t, example)
	source := filepath.Join(t.TempDir(), "example.go")
	require.NoError(t, os.WriteFile(source, fmt.Appendf(nil, aroundExample, example[1], example[2]), 0o600))

	cmd := exec.CommandContext(t.Context(), "go", "build", source)
	cmd.Dir = rig.Root(t)
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
}
