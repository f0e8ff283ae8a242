package call

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
)

func TestAWriteWhoseReplyFindsNoRoomIsNotReportedAsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1 << 20
		inFlight := budget.New(size, status.Error(codes.ResourceExhausted, "full"))
		first, second := Room{claim: inFlight.Claim(), copies: 1}, Room{claim: inFlight.Claim(), copies: 1}
		require.NoError(t, first.Wait(t.Context(), size, true))

		err := second.Wait(t.Context(), size, true)
		require.Equal(t, codes.Unavailable, status.Code(err))
		require.ErrorContains(t, err, "the write was carried out")
	})
}
