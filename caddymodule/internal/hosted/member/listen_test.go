package member

import (
	"net/netip"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOnlyANamesLocalAddressesAreBound(t *testing.T) {
	named := url.URL{Scheme: "https", Host: "node.test:2380"}
	local, foreign := netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("192.0.2.1")

	listen, err := localURLs(named, []netip.Addr{foreign, local, netip.MustParseAddr("::ffff:127.0.0.1")})
	require.NoError(t, err)
	require.Equal(t, []url.URL{{Scheme: "https", Host: "127.0.0.1:2380"}}, listen)

	_, err = localURLs(named, []netip.Addr{foreign})
	require.ErrorContains(t, err, "https://node.test:2380 resolves to [192.0.2.1], which this machine does not have")
}
