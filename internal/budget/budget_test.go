package budget

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

var errFull = errors.New("full")

func TestLargeMessagesShareABudgetThatSmallOnesDoNotNeed(t *testing.T) {
	const size, many = 1 << 20, 16
	b := New(many*size, errFull)
	claims := make([]Claim, many)
	for i := range claims {
		claims[i] = b.Claim()
		require.NoError(t, claims[i].Resize(size/2))
		require.NoError(t, claims[i].Resize(size))
	}
	late := b.Claim()
	require.NoError(t, late.Resize(Small))
	require.ErrorIs(t, late.Resize(Small+1), errFull)
	claims[0].Release()
	require.NoError(t, late.Resize(size))

	late.Release()
	for i := range claims {
		claims[i].Release()
	}
	require.Zero(t, b.used)
}

func TestAMessageLargerThanTheBudgetPassesOnlyAlone(t *testing.T) {
	b := New(2*Small, errFull)
	huge, other := b.Claim(), b.Claim()
	require.NoError(t, other.Resize(Small+1))
	require.ErrorIs(t, huge.Resize(100*Small), errFull)
	other.Release()
	require.NoError(t, huge.Resize(100*Small))
	require.ErrorIs(t, other.Resize(Small+1), errFull)
}
