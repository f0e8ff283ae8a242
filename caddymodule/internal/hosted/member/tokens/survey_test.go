package tokens

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func startWithAuth(t *testing.T, options Options) (*rig.Etcd, []*pb.Member) {
	t.Helper()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4", "--auth-token="+string(options))
	client, voters := etcd.Client(), listOf(t, etcd)
	rig.EnableAuth(t, client, "secret")
	return etcd, voters
}

func listOf(t *testing.T, etcd *rig.Etcd) []*pb.Member {
	t.Helper()
	list, err := etcd.Client().MemberList(t.Context())
	require.NoError(t, err)
	return list.Members
}

func strangerAt(addr string) []*pb.Member {
	return []*pb.Member{{ID: 1, Name: "stranger", ClientURLs: []string{"http://" + addr}}}
}

func TestTokensAreComparedWithEtcdsWithoutALogin(t *testing.T) {
	others := newOptions(t)
	for method, options := range newOptions(t) {
		t.Run(method, func(t *testing.T) {
			_, voters := startWithAuth(t, options)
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
	require.NoError(t, Compare(t.Context(), newOptions(t)["ES256"], Reach{}, listOf(t, rig.StartEtcd(t))))
}

func TestSilenceIsNotAgreementAndTheEndpointsAreAskedLast(t *testing.T) {
	options := newOptions(t)["ES256"]
	etcd, voters := startWithAuth(t, options)
	unreachable := strangerAt(rig.Addr(t))
	require.ErrorContains(t, Compare(t.Context(), options, Reach{}, unreachable), "cannot be compared")
	require.ErrorContains(t, Compare(t.Context(), options, Reach{TLSOnly: true}, voters), "over TLS")
	require.ErrorContains(t, Compare(t.Context(), options, Reach{}, strangerAt(etcd.Addr)), "another member answers there")

	balancer := Reach{Endpoints: []upstream.Endpoint{{Network: "tcp", Address: etcd.Addr}}}
	require.NoError(t, Compare(t.Context(), options, balancer, unreachable))
	require.ErrorContains(t, Compare(t.Context(), "", balancer, unreachable), "the cluster signs JWTs")
}
