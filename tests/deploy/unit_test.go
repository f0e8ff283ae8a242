//go:build linux

package deploy

import (
	"crypto/tls"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const password = "the mirror's own password"

// The test stands in for systemd: it runs the unit's commands in the unit's environment, with the
// unit's directories moved into one of its own. The sandbox is not applied.
func TestTheUnitStartsReloadsAndStopsTheProxy(t *testing.T) {
	t.Parallel()
	authority := rig.NewAuthority(t)
	member := startGuardedEtcd(t, authority)
	config, state, run := t.TempDir(), t.TempDir(), socketDir(t)
	addr, metrics := rig.Addr(t), rig.Addr(t)

	unit := Replace(t, Read(t, "docs/deploy/caddy-etcd.service"),
		"/usr/local/bin/caddy", rig.Binary(t, "caddy"),
		"/etc/caddy-etcd", config, "/var/lib/caddy-etcd", state, "/run/caddy-etcd", run)
	setting := func(name string) []string { return captures(regexp.MustCompile(`(?m)^`+name+`=-?(.*)$`), unit) }
	require.Equal(t, []string{"notify"}, setting("Type"))
	env := setting("Environment")
	control := func(name string) (string, error) { return execute(t, env, strings.Fields(setting(name)[0])) }

	save := func(name, text string) {
		require.NoError(t, os.WriteFile(filepath.Join(config, name), []byte(text), 0o600))
	}
	saveCopy := func(name, from string) {
		text, err := os.ReadFile(from)
		require.NoError(t, err)
		save(name, string(text))
	}
	issue := func(name string) {
		pair := authority.Issue(name)
		saveCopy("server.pem", pair.Cert)
		saveCopy("server.key", pair.Key)
	}
	issue("first")
	saveCopy("etcd-ca.pem", authority.File)
	save("password", password+"\n")
	save("Caddyfile", Replace(t, Example(t, "caddyfile"),
		"10.0.0.1:2379 10.0.0.2:2379 10.0.0.3:2379", member.Addr,
		"servers :2379", "default_bind 127.0.0.1\nservers "+addr,
		"https://:2379", "https://:"+rig.Port(addr),
		"http://:2381", "http://:"+rig.Port(metrics),
		"10.0.0.10", "127.0.0.1",
		"/etc/caddy-etcd", config))

	socket := filepath.Join(run, "notify")
	expect := listenAsSystemd(t, socket)
	caddy := rig.Start(t, "caddy", append(env, "NOTIFY_SOCKET="+socket), strings.Fields(setting("ExecStart")[0])...)
	expect("RELOADING=1", "READY=1")
	out, err := control("ExecStartPost")
	require.NoError(t, err, out)
	admin, err := os.Stat(filepath.Join(run, "admin.sock"))
	require.NoError(t, err)
	require.Zero(t, admin.Mode().Perm()&0o077, "other users may open the admin socket")

	client := rig.ClientWith(t, clientv3.Config{
		Endpoints: []string{addr}, TLS: authority.Trusting(), Username: "root", Password: "root", Context: rig.Bounded(t),
	})
	events := client.Watch(rig.Bounded(t), "key", clientv3.WithCreatedNotify())
	require.True(t, (<-events).Created)

	// The Caddyfile stays as it is, so only --force makes this a reload.
	issue("second")
	out, err = control("ExecReload")
	require.NoError(t, err, out)
	expect("RELOADING=1", "READY=1")
	rig.Eventually(t, "the new certificate", func() bool {
		conn, err := tls.Dial("tcp", addr, authority.Trusting())
		if err != nil {
			return false
		}
		defer conn.Close()
		return conn.ConnectionState().PeerCertificates[0].Subject.CommonName == "second"
	})
	rig.Put(t, client, "key", "value")
	require.Len(t, (<-events).Events, 1)

	// clientv3 would hide a stream that had ended, and the metrics would not.
	page := get(t, metrics, "/metrics")
	require.Contains(t, page, "\ncaddy_etcd_connections 1\n")
	require.Contains(t, page, `caddy_etcd_watch_cancels_total{cluster="default",reason="stream_closed"} 0`)
	require.Empty(t, get(t, metrics, "/config/"), "the metrics site serves more than metrics")

	save("server.key", "not a key")
	out, err = control("ExecReload")
	require.Error(t, err, out)
	rig.Put(t, client, "key", "still served")
	require.Len(t, (<-events).Events, 1)
	require.Contains(t, get(t, metrics, "/metrics"), "\ncaddy_config_last_reload_successful 0\n")

	require.NoError(t, caddy.Stop())
	require.NotContains(t, caddy.Log(), password)
	kept, err := os.ReadDir(filepath.Join(state, "caddy", "etcd", "default", "mirror"))
	require.NoError(t, err)
	require.NotEmpty(t, kept, "the mirror is not in the state directory")
}

// startGuardedEtcd starts an etcd with TLS and auth, and the user that the page's Caddyfile names.
func startGuardedEtcd(t *testing.T, authority *rig.Authority) *rig.Etcd {
	t.Helper()
	pair := authority.Issue("etcd")
	member := rig.Cluster(t, 1, rig.EtcdOptions{
		ClientTLS: authority.Trusting(), Flags: []string{"--cert-file=" + pair.Cert, "--key-file=" + pair.Key},
	}).Members[0]
	rig.EnableAuth(t, member.Client(), "root", rig.NewUser("mirror", password, rig.Read("")))
	return member
}

// listenAsSystemd returns a function that waits for the next notifications, and checks them.
func listenAsSystemd(t *testing.T, socket string) func(want ...string) {
	t.Helper()
	conn, err := net.ListenPacket("unixgram", socket)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	deadline, _ := rig.Bounded(t).Deadline()
	require.NoError(t, conn.SetDeadline(deadline))
	return func(want ...string) {
		t.Helper()
		buffer := make([]byte, 4096)
		for _, state := range want {
			n, _, err := conn.ReadFrom(buffer)
			require.NoError(t, err, "waiting for %s", state)
			require.Equal(t, state, string(buffer[:n]))
		}
	}
}

// socketDir is t.TempDir without the test's name, which can make a socket's path too long.
func socketDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "deploy")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// execute runs a command with no environment but env, and returns all that it prints.
func execute(t *testing.T, env, argv []string) (string, error) {
	t.Helper()
	cmd := exec.CommandContext(rig.Bounded(t), argv[0], argv[1:]...)
	cmd.Env = env
	out, err := cmd.CombinedOutput()
	return string(out), err
}
