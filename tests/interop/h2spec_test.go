//go:build interop

package interop

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestTheListenerWrapperPassesH2spec(t *testing.T) {
	if rig.OnGoServer() {
		t.Skip("it tests the listener wrapper")
	}
	h2spec := rig.Tool(t, "tests/h2spec", "h2spec")
	cert, key, _ := rig.SelfSigned(t, "site")
	plain := rig.Port(rig.Addr(t))
	secure := rig.Port(rig.Addr(t))
	// Several cases need a handler that reads the whole request, and a body of five bytes or more.
	const site = `respond "hello {http.request.body}"`
	rig.StartCaddy(t, rig.Config{Sites: fmt.Sprintf("http://:%s {\n%s\n}\nhttps://:%s {\ntls %s %s\n%[2]s\n}", plain, site, secure, cert, key)})

	for name, c := range map[string]struct{ flags, failures []string }{
		"TLS": {flags: []string{"--port", secure, "--tls", "--insecure"}},
		// Without TLS, what does not start as HTTP/2 is taken for HTTP/1.1, which the port serves too.
		// So the answer to it is a 400 before the connection closes.
		"h2c": {[]string{"--port", plain}, []string{"Sends invalid connection preface"}},
	} {
		t.Run(name, func(t *testing.T) {
			// It exits with 1 if any case fails.
			out, _ := exec.CommandContext(t.Context(), h2spec, append(c.flags, "--host", "127.0.0.1", "--strict", "--timeout", "10")...).CombinedOutput()
			_, summary, _ := strings.Cut(string(out), "Failures:")
			require.Contains(t, string(out), fmt.Sprintf("146 tests, %d passed, 0 skipped", 146-len(c.failures)), summary)
			for _, failure := range c.failures {
				require.Contains(t, summary, failure)
			}
		})
	}
}
