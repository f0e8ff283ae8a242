package tokens

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestTokensAreComparedWithEtcds(t *testing.T) {
	others := newOptions(t)
	for method, options := range newOptions(t) {
		t.Run(method, func(t *testing.T) {
			etcd := rig.StartEtcd(t, "--bcrypt-cost=4", "--auth-token="+string(options))
			client, conn := etcd.Client(), rig.Conn(t, etcd.Addr)
			rig.EnableAuth(t, client, "secret")
			login, err := client.Authenticate(t.Context(), "root", "secret")
			require.NoError(t, err)
			own, noLogin := upstream.ByToken(login.Token), upstream.Credential{}

			require.NoError(t, Compare(t.Context(), options, conn, own))
			require.NoError(t, Compare(t.Context(), options, conn, noLogin))
			require.ErrorContains(t, Compare(t.Context(), others["ES256"], conn, noLogin), "simple tokens, or signs JWTs with another key")
			if method == "simple" {
				require.ErrorContains(t, Compare(t.Context(), others["ES256"], conn, own), "the cluster has simple tokens, and")
				return
			}
			require.ErrorContains(t, Compare(t.Context(), "", conn, own), "the cluster signs JWTs, and")
			require.ErrorContains(t, Compare(t.Context(), others[method], conn, own), "the cluster signs JWTs with another key")
		})
	}
}

func TestWithAuthOffAnyTokensMayJoin(t *testing.T) {
	conn := rig.Conn(t, rig.StartEtcd(t).Addr)
	require.NoError(t, Compare(t.Context(), newOptions(t)["ES256"], conn, upstream.Credential{}))
}

func TestSilenceIsNotAgreement(t *testing.T) {
	require.ErrorContains(t, Compare(t.Context(), Simple, rig.Conn(t, rig.Addr(t)), upstream.Credential{}), "comparing auth_token")
}
