package watch_test

import (
	"bytes"
	"crypto/sha256"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

type etcdctl struct {
	t    *testing.T
	addr string
}

func (c etcdctl) argv(args ...string) []string {
	return append([]string{rig.Binary(c.t, "etcdctl"), "--endpoints", c.addr, "--dial-timeout=30s", "--command-timeout=30s"}, args...)
}

func (c etcdctl) runWith(stdin string, args ...string) string {
	c.t.Helper()
	argv := c.argv(args...)
	cmd := exec.CommandContext(rig.Bounded(c.t), argv[0], argv[1:]...)
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	require.NoError(c.t, err, "etcdctl %v: %s", args, &stderr)
	return string(out)
}

func (c etcdctl) run(args ...string) string {
	c.t.Helper()
	return c.runWith("", args...)
}

func (c etcdctl) start(args ...string) *rig.Process {
	return rig.Start(c.t, "etcdctl", nil, c.argv(args...)...)
}

func awaitOutput(t *testing.T, p *rig.Process, want string) {
	t.Helper()
	rig.Eventually(t, "the output "+want, func() bool { return strings.Contains(p.Log(), want) })
}

// startExample runs Caddyfile.example with free ports, and returns the address
// that stands for port 2379.
func startExample(t *testing.T) (*rig.Process, string) {
	example, err := os.ReadFile(filepath.Join(rig.Root(t), "Caddyfile.example"))
	require.NoError(t, err)
	var etcdAddr string
	config := sitePort.ReplaceAllStringFunc(string(example), func(site string) string {
		parts, addr := sitePort.FindStringSubmatch(site), rig.Addr(t)
		if parts[2] == "2379" {
			etcdAddr = addr
		}
		return parts[1] + rig.Port(addr) + " {"
	})
	require.NotEmpty(t, etcdAddr, "the example has no site on port 2379")

	home := t.TempDir()
	path := filepath.Join(home, "Caddyfile")
	require.NoError(t, os.WriteFile(path, []byte(config), 0o600))
	env := []string{"CADDY_ADMIN=" + rig.Addr(t), "XDG_DATA_HOME=" + home, "XDG_CONFIG_HOME=" + home}
	return rig.Start(t, "caddy", env, rig.Binary(t, "caddy"), "run", "--config", path), etcdAddr
}

var sitePort = regexp.MustCompile(`(?m)^([^\s#]*:)(\d+) \{`)

func awaitReady(t *testing.T, addr string) {
	t.Helper()
	client := http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	rig.Eventually(t, addr+" to be ready", func() bool {
		resp, err := client.Get("http://" + addr + "/readyz")
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	})
}

func TestExampleStartsAndStopsWithoutAWarning(t *testing.T) {
	t.Parallel()
	caddy, addr := startExample(t)
	awaitReady(t, addr)
	require.NoError(t, caddy.Stop())
	for line := range strings.Lines(caddy.Log()) {
		// Caddy says goodbye in a warning, and etcd warns if the machine is slow.
		if !strings.Contains(line, "exiting; byeee") && !slowness.MatchString(line) {
			require.Contains(t, line, `"level":"info"`)
		}
	}
}

var slowness = regexp.MustCompile(`took too long|slow fdatasync`)

func TestExampleServesEtcdctl(t *testing.T) {
	t.Parallel()
	caddy, addr := startExample(t)
	awaitReady(t, addr)
	ctl := etcdctl{t, addr}

	require.Equal(t, "OK\n", ctl.run("put", "/app/a", "1"))
	watch := ctl.start("watch", "--prefix", "/app/", "--rev=1")
	awaitOutput(t, watch, "PUT\n/app/a\n1\n")
	ctl.run("put", "/app/b", "2")
	awaitOutput(t, watch, "PUT\n/app/b\n2\n")

	const both = "/app/a\n1\n/app/b\n2\n"
	require.Equal(t, both, ctl.run("get", "--prefix", "/app/"))
	require.Equal(t, both, ctl.run("get", "--prefix", "/app/", "--stream"))

	require.Contains(t, ctl.runWith("value(\"/app/a\") = \"1\"\n\nput /app/c won\n\nput /app/c lost\n\n", "txn"), "SUCCESS")
	awaitOutput(t, watch, "PUT\n/app/c\nwon\n")

	lease := strings.Fields(ctl.run("lease", "grant", "600"))[1]
	ctl.run("put", "/app/leased", "x", "--lease", lease)
	require.Contains(t, ctl.run("lease", "keep-alive", "--once", lease), "keepalived with TTL(600)")
	require.Contains(t, ctl.run("lease", "timetolive", "--keys", lease), "/app/leased")
	ctl.run("lease", "revoke", lease)
	awaitOutput(t, watch, "DELETE\n/app/leased\n")

	holder := ctl.start("lock", "mutex")
	awaitOutput(t, holder, "mutex/")
	waiter := ctl.start("lock", "mutex")
	rig.Eventually(t, "the second locker to queue", func() bool {
		return strings.Count(ctl.run("get", "--prefix", "mutex/", "--keys-only"), "mutex/") == 2
	})
	require.NotContains(t, waiter.Log(), "mutex/")
	require.NoError(t, holder.Stop())
	awaitOutput(t, waiter, "mutex/")
	require.NoError(t, waiter.Stop())

	snapshot := filepath.Join(t.TempDir(), "snapshot.db")
	ctl.run("snapshot", "save", snapshot)
	saved, err := os.ReadFile(snapshot)
	require.NoError(t, err)
	require.Greater(t, len(saved), sha256.Size)
	db, sum := saved[:len(saved)-sha256.Size], saved[len(saved)-sha256.Size:]
	require.Equal(t, sha256.Sum256(db), [sha256.Size]byte(sum))
	require.True(t, bytes.Contains(db, []byte("/app/c")), "the snapshot lacks a key")

	require.NoError(t, caddy.Stop(), "an open watch must not hold up the exit")
	caddy.Restart()
	awaitReady(t, addr)
	require.Equal(t, both+"/app/c\nwon\n", ctl.run("get", "--prefix", "/app/"))
	ctl.run("put", "/app/d", "4")
	awaitOutput(t, watch, "PUT\n/app/d\n4\n")
	require.Equal(t, 1, strings.Count(watch.Log(), "PUT\n/app/b\n"), "the resumed watch repeated an event")
}
