package tokens

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func startWithAuth(t *testing.T, options Options) *rig.Etcd {
	t.Helper()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4", "--auth-token="+string(options))
	client := etcd.Client()
	check := func(_ any, err error) { t.Helper(); require.NoError(t, err) }
	check(client.UserAdd(t.Context(), "root", "secret"))
	check(client.UserGrantRole(t.Context(), "root", "root"))
	check(client.AuthEnable(t.Context()))
	return etcd
}

func voterAt(addr string) []*pb.Member {
	return []*pb.Member{{ID: 1, Name: "m0", ClientURLs: []string{"http://" + addr}}}
}

func TestTokensAreComparedWithEtcdsWithoutALogin(t *testing.T) {
	others := newOptions(t)
	for method, options := range newOptions(t) {
		t.Run(method, func(t *testing.T) {
			voters := voterAt(startWithAuth(t, options).Addr)
			require.NoError(t, Compare(t.Context(), options, Reach{}, voters))
			if method == "simple" {
				require.ErrorContains(t, Compare(t.Context(), others["ES256"], Reach{}, voters), "the cluster has simple tokens (seen at m0)")
				return
			}
			require.ErrorContains(t, Compare(t.Context(), "", Reach{}, voters), "the cluster signs JWTs (seen at m0)")
			require.ErrorContains(t, Compare(t.Context(), others[method], Reach{}, voters), "another key")
		})
	}
}

func TestWithAuthOffAnyTokensMayJoin(t *testing.T) {
	require.NoError(t, Compare(t.Context(), newOptions(t)["ES256"], Reach{}, voterAt(rig.StartEtcd(t).Addr)))
}

func TestSilenceIsNotAgreementAndTheEndpointsAreAskedLast(t *testing.T) {
	options := newOptions(t)["ES256"]
	etcd, unreachable := startWithAuth(t, options), voterAt(rig.Addr(t))
	require.ErrorContains(t, Compare(t.Context(), options, Reach{}, unreachable), "cannot be compared")
	require.ErrorContains(t, Compare(t.Context(), options, Reach{TLSOnly: true}, voterAt(etcd.Addr)), "over TLS")

	balancer := Reach{Endpoints: []upstream.Endpoint{{Network: "tcp", Address: etcd.Addr}}}
	require.NoError(t, Compare(t.Context(), options, balancer, unreachable))
	require.ErrorContains(t, Compare(t.Context(), "", balancer, unreachable), "the cluster signs JWTs")
}
