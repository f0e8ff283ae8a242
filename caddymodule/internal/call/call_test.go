package call

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

func TestOnlyARefusalShowsThatASentRequestHasNotRun(t *testing.T) {
	sent, unsent := &Call{Sent: true}, &Call{}
	for _, err := range []error{context.Canceled, rpctypes.ErrGRPCTimeout, rpctypes.ErrGRPCLeaderChanged, rpctypes.ErrGRPCNoSpace} {
		require.True(t, sent.MayHaveRun(err), err)
		require.False(t, unsent.MayHaveRun(err), err)
	}
	for _, err := range []error{
		rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCInvalidAuthToken, rpctypes.ErrGRPCLeaseNotFound,
		rpctypes.ErrGRPCRequestTooLarge, rpctypes.ErrGRPCRequestTooManyRequests,
	} {
		require.False(t, sent.MayHaveRun(err), err)
	}
}
