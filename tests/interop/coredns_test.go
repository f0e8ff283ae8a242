//go:build interop

package interop

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestCoreDNSResolvesThroughTheProxy(t *testing.T) {
	all := entrances(t)
	client := rig.Client(t, all["an address"].endpoints)
	for name, e := range all {
		addr, corefile := rig.Addr(t), filepath.Join(t.TempDir(), "Corefile")
		port := rig.Port(addr)
		options := "endpoint " + strings.ReplaceAll(e.endpoints, ",", " ")
		if e.caFile != "" {
			options += "\ntls " + e.caFile
		}
		require.NoError(t, os.WriteFile(corefile, fmt.Appendf(nil, "shop.test:%s {\nbind 127.0.0.1\netcd {\n%s\n}\n}\n", port, options), 0o600))
		rig.Start(t, "coredns", nil, program(t, "coredns"), "-conf", corefile)

		for _, host := range []string{"127.0.0.7", "127.0.0.8"} {
			_, err := client.Put(t.Context(), "/skydns/test/shop/web", fmt.Sprintf(`{"host":%q,"port":9000,"ttl":30}`, host))
			require.NoError(t, err)
			rig.Eventually(t, fmt.Sprintf("CoreDNS to give %s, with %s as its endpoint", host, name), func() bool {
				found, _ := upstream.Resolver([]string{addr}).LookupHost(t.Context(), "web.shop.test.")
				return slices.Equal(found, []string{host})
			})
		}
	}
}
