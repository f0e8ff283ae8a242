package discovery

import (
	"hash/maphash"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAllowancesAreByClientAndBounded(t *testing.T) {
	l := &limits{requestsPerMinute: 1, tokensPerMinute: 1, seed: maphash.MakeSeed(), clients: map[uint64]*allowance{}}
	of := func(addr string) *allowance { return l.of(netip.MustParseAddr(addr)) }
	require.Same(t, of("2001:db8::1"), of("2001:db8::ffff:2"))
	require.Same(t, of("192.0.2.1"), of("::ffff:192.0.2.1"))

	addr := netip.MustParseAddr("10.0.0.0")
	for range 3 * allowances {
		l.of(addr)
		addr = addr.Next()
	}
	require.LessOrEqual(t, len(l.clients), allowances)
	require.Greater(t, len(l.clients), allowances/2)
}
