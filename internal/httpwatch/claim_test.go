package httpwatch

import (
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLargeRepliesShareABudgetThatSmallOnesDoNotNeed(t *testing.T) {
	const limit = 1 << 20
	var total atomic.Int64
	claims := make([]claim, fullReplies)
	for i := range claims {
		claims[i] = claim{total: &total, limit: limit}
		require.NoError(t, claims[i].resize(limit/2))
		require.NoError(t, claims[i].resize(limit))
		require.ErrorIs(t, claims[i].resize(limit+1), errTooLarge)
	}
	late := claim{total: &total, limit: limit}
	require.NoError(t, late.resize(smallReply))
	require.ErrorIs(t, late.resize(smallReply+1), errBusy)
	claims[0].release()
	require.NoError(t, late.resize(limit))

	late.release()
	for i := range claims {
		claims[i].release()
	}
	require.Zero(t, total.Load())
}
