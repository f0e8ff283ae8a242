package wake

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestACrowdIsCalledInOrderButForThoseWhoLeft(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	called := make(chan int, 10)
	places := make([]*Place, 6)
	for i := range places {
		places[i] = OnDone(ctx, func() { called <- i })
	}
	for _, i := range []int{0, 3, 3, 5} {
		places[i].Leave()
	}
	require.Empty(t, called)
	cancel()
	require.Equal(t, []int{1, 2, 4}, []int{<-called, <-called, <-called})
	places[1].Leave()

	late := OnDone(ctx, func() { called <- -1 })
	require.Equal(t, -1, <-called)
	late.Leave()
}
