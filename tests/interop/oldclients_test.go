//go:build interop

package interop

import (
	"bufio"
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An entrance is a way to one proxy. caFile is empty without TLS.
type entrance struct{ endpoints, url, caFile string }

// entrances starts a proxy with the listener wrapper, which old clients need.
func entrances(t *testing.T) map[string]entrance {
	if rig.OnGoServer() {
		t.Skip("Go's server refuses these clients' :authority")
	}
	secure := rig.Addr(t)
	cert, key, _ := rig.SelfSigned(t, "proxy")
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{rig.StartEtcd(t).Addr}, Sites: fmt.Sprintf("https://%s {\ntls %s %s\netcd_proxy\n}", secure, cert, key),
	})
	url := "http://" + proxy.Addr
	return map[string]entrance{
		"an address": {endpoints: proxy.Addr, url: url},
		"a URL":      {endpoints: url, url: url},
		"a list":     {endpoints: proxy.Addr + "," + url, url: url},
		"TLS":        {endpoints: "https://" + secure, url: "https://" + secure, caFile: cert},
	}
}

func TestClientv3OfEtcd350(t *testing.T) {
	all := entrances(t)
	client := rig.Tool(t, "tests/client/3.5.0", "client")
	for name, e := range all {
		out, err := exec.CommandContext(t.Context(), client, e.endpoints, e.caFile).CombinedOutput()
		require.NoError(t, err, "%s: %s", name, out)
		require.Equal(t, fmt.Sprintf("watched value\nrenewed for 60\nsynced to [%s]\ngot value\n", e.url), string(out), name)
	}
}

func TestDebiansEtcdctl(t *testing.T) {
	for name, e := range entrances(t) {
		command := func(args ...string) *exec.Cmd {
			if e.caFile != "" {
				args = append([]string{"--cacert", e.caFile}, args...)
			}
			return exec.CommandContext(t.Context(), program(t, "etcdctl-3.4"), append([]string{"--endpoints", e.endpoints}, args...)...)
		}
		run := func(args ...string) string {
			out, err := command(args...).CombinedOutput()
			require.NoError(t, err, "%s: %s", name, out)
			return string(out)
		}
		require.Contains(t, run("version"), "version: 3.4")
		require.Equal(t, "OK\n", run("put", name, "value"))
		require.Equal(t, "value\n", run("get", name, "--print-value-only"))
		require.Contains(t, run("member", "list"), e.url)
		require.Contains(t, run("lock", "lock", "echo", "held"), "held")

		watch := command("watch", name, "--rev", "1")
		out, err := watch.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, watch.Start())
		line, err := bufio.NewReader(out).ReadString('\n')
		require.NoError(t, err)
		require.Equal(t, "PUT\n", line)
		require.NoError(t, watch.Process.Kill())
		require.Error(t, watch.Wait())
	}
}
