//go:build linux

package deploy

import (
	"encoding/json"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An image is what the Dockerfile's last stage would run, with its paths moved into the test's.
type image struct {
	env, command, healthCheck []string
	addr, metrics, volume     string
}

func readImage(t *testing.T) image {
	t.Helper()
	im := image{addr: rig.Addr(t), metrics: rig.Addr(t), volume: t.TempDir()}
	build, stage, _ := strings.Cut(Read(t, "xcaddy/Dockerfile"), "FROM scratch")
	require.Contains(t, build, "xcaddy/image.Caddyfile /image/etc/caddy/Caddyfile")
	stage = Replace(t, stage,
		"/tmp/", socketDir(t)+"/",
		"=/data", "="+im.volume,
		"/etc/caddy/Caddyfile", filepath.Join(rig.Root(t), "xcaddy", "image.Caddyfile"),
		`["caddy"`, `["`+rig.Binary(t, "caddy")+`"`)
	instruction := func(start string) []string { return captures(regexp.MustCompile(`(?m)^`+start+` (.*)$`), stage) }
	argv := func(start string) (args []string) {
		require.Len(t, instruction(start), 1, start)
		require.NoError(t, json.Unmarshal([]byte(instruction(start)[0]), &args))
		return args
	}
	im.env = append(instruction("ENV"), "LISTEN_PORT="+rig.Port(im.addr), "METRICS_PORT="+rig.Port(im.metrics))
	im.command = slices.Concat(argv("ENTRYPOINT"), argv("CMD"))
	im.healthCheck = argv(`HEALTHCHECK .*\n\tCMD`)
	return im
}

func TestTheImageServesOnLoopbackAndIsHealthyWhileReady(t *testing.T) {
	t.Parallel()
	member, im := rig.StartEtcd(t), readImage(t)
	healthy := func() bool {
		_, err := execute(t, im.env, im.healthCheck)
		return err == nil
	}
	caddy := rig.Start(t, "caddy", append(im.env, "ETCD_ENDPOINTS="+member.Addr), im.command...)
	rig.Eventually(t, "the health check to pass", healthy)

	rig.Put(t, rig.Client(t, im.addr), "key", "value")
	require.Contains(t, get(t, im.metrics, "/metrics"), `caddy_etcd_ready{cluster="default"} 1`)
	require.DirExists(t, filepath.Join(im.volume, "caddy", "etcd", "default", "mirror"))
	for _, addr := range []string{im.addr, im.metrics} {
		// The port is free at another address only if Caddy has not taken it at all of them.
		listener, err := net.Listen("tcp", "127.0.0.2:"+rig.Port(addr))
		require.NoError(t, err)
		require.NoError(t, listener.Close())
	}

	member.Kill()
	rig.Eventually(t, "the health check to fail", func() bool { return !healthy() })
	require.NoError(t, caddy.Stop())
}

func TestTheImageSaysThatItNeedsEndpoints(t *testing.T) {
	t.Parallel()
	im := readImage(t)
	out, err := execute(t, im.env, im.command)
	require.Error(t, err)
	require.Contains(t, out, "ETCD_ENDPOINTS")
}

func TestTheImagesBuildHasEverySourceAndANewEnoughGo(t *testing.T) {
	rig.Slow(t)
	t.Parallel()
	list := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{if and .Module .Module.Main}}{{.Dir}}{{end}}", "./xcaddy")
	list.Dir = rig.Root(t)
	dirs, err := list.Output()
	require.NoError(t, err)
	require.NotEmpty(t, dirs)
	ignore := strings.Split(Read(t, "xcaddy/Dockerfile.dockerignore"), "\n")
	for dir := range strings.Lines(string(dirs)) {
		relative, err := filepath.Rel(list.Dir, strings.TrimSpace(dir))
		require.NoError(t, err)
		top, _, _ := strings.Cut(relative, "/")
		if top == "." {
			top = "*.go"
		}
		assert.Contains(t, ignore, "!"+top)
	}

	release := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindStringSubmatch(Read(t, "go.mod"))[1]
	require.Contains(t, Read(t, "xcaddy/Dockerfile"), " golang:"+release+" ")
}
