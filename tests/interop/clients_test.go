//go:build interop

package interop

import (
	"context"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestPythonEtcd3CannotTellTheProxyFromEtcd(t *testing.T) {
	checkClient(t, python(t, "etcd3", "testdata/use_etcd3.py")...)
}

func TestPythonEtcd3gwCannotTellTheProxyFromEtcd(t *testing.T) {
	checkClient(t, python(t, "etcd3gw", "testdata/use_etcd3gw.py")...)
}

func TestPatroniCannotTellTheProxyFromEtcd(t *testing.T) {
	checkClient(t, python(t, "patroni.dcs.etcd3", "testdata/use_patroni.py")...)
}

// Patroni logs in if it has a password, and goes on only if it can read from the
// error that auth is off. It knows only the errors of etcd 3.4 and 3.5.
func TestPatroniWithAPasswordStartsOnAnOlderEtcd(t *testing.T) {
	argv := append(python(t, "patroni.dcs.etcd3", "testdata/use_patroni.py"), "patroni", password)
	for release, binary := range map[string]string{"3.4": program(t, "etcd-3.4"), "3.5": rig.EtcdRelease(t, "3.5")} {
		start := func(t *testing.T) string { return rig.Cluster(t, 1, rig.EtcdOptions{Binary: binary}).Members[0].Addr }
		t.Run(release+"/etcd", func(t *testing.T) { runClient(t, start(t), argv) })
		t.Run(release+"/proxy", func(t *testing.T) {
			runClient(t, rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{start(t)}}).Addr, argv)
		})
	}
}

func TestNodeEtcd3CannotTellTheProxyFromEtcd(t *testing.T) {
	checkClient(t, program(t, "node"), "testdata/use_etcd3.js", installed(t, "npm/node_modules/etcd3"))
}

// python returns the command for a script that needs module.
func python(t *testing.T, module, script string) []string {
	t.Helper()
	// -I ignores PYTHONOPTIMIZE, which would remove the script's assertions.
	interpreter := program(t, "python3")
	out, err := exec.CommandContext(t.Context(), interpreter, "-I", "-c", "import "+module).CombinedOutput()
	require.NoError(t, err, "Python's %s is missing; %s\n%s", module, installHint, out)
	return []string{interpreter, "-I", script}
}

// checkClient runs a script on an empty cluster. It runs on etcd too, so that the
// script is known to expect what etcd does.
func checkClient(t *testing.T, argv ...string) {
	t.Run("etcd", func(t *testing.T) { runClient(t, rig.StartEtcd(t).Addr, argv) })
	onEachReadsSetting(t, func(t *testing.T, _ *rig.Etcd, proxy *rig.Proxy) {
		runClient(t, proxy.Addr, argv)
		rig.Eventually(t, "the client's watches to end with it", func() bool { return proxy.Metric("caddy_etcd_watches") == 0 })
	})
}

// runClient adds the host and port to argv. A script ends by printing "ok", since
// Node.js also exits with 0 when it runs out of things to wait for.
func runClient(t *testing.T, addr string, argv []string) {
	t.Helper()
	host, port, err := net.SplitHostPort(addr)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Args = append(cmd.Args, host, port)
	cmd.Env = append(os.Environ(), "no_proxy="+host, "no_grpc_proxy="+host)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())
	require.Equal(t, "ok\n", string(out), stderr.String())
}
