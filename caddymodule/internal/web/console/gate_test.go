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

func TestASecretSetIsBoundedInTimeAndSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSecretSet(time.Minute, 2)
		var issued []string
		for range 3 {
			issued = append(issued, s.issue())
			time.Sleep(10 * time.Second)
		}
		require.False(t, s.has(issued[0]))
		require.False(t, s.has(""))
		require.True(t, s.take(issued[1]))
		require.False(t, s.take(issued[1]))
		require.True(t, s.has(issued[2]))
		time.Sleep(50 * time.Second)
		require.False(t, s.take(issued[2]))
	})
}

func FuzzParseLogin(f *testing.F) {
	f.Add(login{user: "ann", token: "a.b~c", rights: "00ff"}.encode())
	f.Add("~.")
	f.Fuzz(func(t *testing.T, cookie string) {
		who, ok := parseLogin(cookie)
		if ok {
			again, _ := parseLogin(who.encode())
			require.Equal(t, who, again)
		}
	})
}

// judged returns sessions whose etcd takes "root" for root, or else fails with *fault.
func judged(fault *error) *sessions {
	return newSessions(func(_ context.Context, who login, _ rights) (rights, error) {
		return rights{root: who.user == "root"}, *fault
	})
}

func TestRootIsRememberedForALimitedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var fault error
		s, root := judged(&fault), login{user: "root", token: "token"}
		askAfter := func(pause time.Duration, answer error) {
			time.Sleep(pause)
			fault = answer
			_, err := s.rightsOf(t.Context(), root)
			require.Equal(t, answer, err)
		}
		askAfter(0, errNoEtcd)
		require.False(t, s.wasRoot(root))
		askAfter(0, nil)
		askAfter(rootGrace-answerLife, errNoEtcd)
		require.True(t, s.wasRoot(root))
		askAfter(answerLife, errNoEtcd)
		require.False(t, s.wasRoot(root))

		askAfter(answerLife, nil)
		require.True(t, s.wasRoot(root))
		askAfter(answerLife, errLoggedOut)
		require.False(t, s.wasRoot(root))
	})
}

func TestOtherLoginsDoNotPushRootOut(t *testing.T) {
	s, root := judged(new(error)), login{user: "root", token: "token"}
	_, err := s.rightsOf(t.Context(), root)
	require.NoError(t, err)
	for i := range 2 * maxSessions {
		_, err := s.rightsOf(t.Context(), login{user: "ann", token: fmt.Sprint(i)})
		require.NoError(t, err)
	}
	require.Len(t, s.byLogin, maxSessions)
	require.True(t, s.wasRoot(root))
}

func TestLoginsThatEtcdHoldsUpDoNotKeepAKnownOneOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSessions(func(_ context.Context, who login, _ rights) (rights, error) {
			if who.user == "root" {
				return rootRights, nil
			}
			time.Sleep(askTimeout)
			return rights{}, errNoEtcd
		})
		ask := func(user string) error {
			_, err := s.rightsOf(t.Context(), login{user: user, token: "token"})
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
