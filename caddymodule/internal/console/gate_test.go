package console

import (
	"context"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestOnlyALoopbackPeerIsLocal(t *testing.T) {
	for peer, local := range map[string]bool{
		"127.0.0.1:1": true, "[::1]:1": true, "[::ffff:127.0.0.1]:1": true,
		"192.0.2.1:1": false, "[2001:db8::1]:1": false, "@": false, "": false,
	} {
		require.Equal(t, local, Request{Request: &http.Request{RemoteAddr: peer, Host: "localhost"}}.local(), peer)
	}
}

// judged returns sessions whose etcd takes "root" for root, or else fails with *fault.
func judged(fault *error) *sessions {
	return newSessions(func(_ context.Context, who login) (rights, error) { return rights{root: who.user == "root"}, *fault })
}

func TestRootIsRememberedForALimitedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var fault error
		s, root := judged(&fault), login{"root", "token"}
		askAfter := func(pause time.Duration, answer error) {
			time.Sleep(pause)
			fault = answer
			_, err := s.rightsOf(t.Context(), root)
			require.Equal(t, answer, err)
		}
		askAfter(0, errNoEtcd)
		require.False(t, s.wasRoot(root))
		askAfter(0, nil)
		askAfter(rootGrace-time.Second, errNoEtcd)
		require.True(t, s.wasRoot(root))
		askAfter(rightsLife, errNoEtcd)
		require.False(t, s.wasRoot(root))

		askAfter(rightsLife, nil)
		require.True(t, s.wasRoot(root))
		askAfter(rightsLife, errLoggedOut)
		require.False(t, s.wasRoot(root))
	})
}

func TestOtherLoginsDoNotPushRootOut(t *testing.T) {
	s, root := judged(new(error)), login{"root", "token"}
	_, err := s.rightsOf(t.Context(), root)
	require.NoError(t, err)
	for i := range 2 * maxSessions {
		_, err := s.rightsOf(t.Context(), login{"ann", fmt.Sprint(i)})
		require.NoError(t, err)
	}
	require.Len(t, s.byLogin, maxSessions)
	require.True(t, s.wasRoot(root))
}

func TestLoginsThatEtcdHoldsUpDoNotKeepAKnownOneOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSessions(func(_ context.Context, who login) (rights, error) {
			if who.user == "root" {
				return rootRights, nil
			}
			time.Sleep(askTimeout)
			return rights{}, errNoEtcd
		})
		ask := func(user string) error {
			_, err := s.rightsOf(t.Context(), login{user, "token"})
			return err
		}
		require.NoError(t, ask("root"))
		for i := range maxStrangers {
			go func() { _ = ask(fmt.Sprint(i)) }()
		}
		synctest.Wait()
		require.Equal(t, http.StatusTooManyRequests, refusalOf(ask("one more")).status)
		require.NoError(t, ask("root"))
		time.Sleep(askTimeout)
	})
}
