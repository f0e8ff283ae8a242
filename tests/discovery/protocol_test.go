package discovery

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestProtocols(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	d, other := startOn(t, store, ""), startOn(t, store, "")
	client := rig.Client(t, d.Addr)

	t.Run("a new token names this server", func(t *testing.T) {
		for _, c := range []struct{ method, query, body, size string }{
			{http.MethodGet, "", "", "3"},
			{http.MethodPut, "?size=1", "", "1"},
			{http.MethodPost, "?size=15", "", "15"},
			{http.MethodPost, "", "size=5", "5"},
		} {
			link := open(t, c.method, d.URL+"/new"+c.query, c.body, "").text(t, http.StatusOK)
			require.Regexp(t, "^"+regexp.QuoteMeta(d.URL)+"/[0-9a-f]{32}$", link)
			require.Equal(t, c.size, v2(t, http.StatusOK, http.MethodGet, link+"/_config/size", "").Node.Value)
		}
	})

	t.Run("a new token as JSON", func(t *testing.T) {
		var minted struct {
			Token, URL string
			Size       int
			Expires    time.Time
		}
		body := open(t, http.MethodGet, d.URL+"/new?size=5", "", "application/json").text(t, http.StatusOK)
		require.NoError(t, json.Unmarshal([]byte(body), &minted))
		require.Equal(t, d.URL+"/"+minted.Token, minted.URL)
		require.Equal(t, 5, minted.Size)
		require.WithinDuration(t, time.Now().Add(24*time.Hour), minted.Expires, time.Hour)
	})

	t.Run("the v2 sequence", func(t *testing.T) {
		token := d.Mint(3)
		link, key := d.URL+"/"+token, "/_etcd/registry/"+token
		minted := v2(t, http.StatusOK, http.MethodGet, link+"/_config/size", "").Node.CreatedIndex
		require.JSONEq(t,
			fmt.Sprintf(`{"action":"get","node":{"key":"%s/_config/size","value":"3","modifiedIndex":%d,"createdIndex":%[2]d}}`, key, minted),
			open(t, http.MethodGet, link+"/_config/size?quorum=false&recursive=false&sorted=false", "", "").text(t, http.StatusOK))
		require.JSONEq(t,
			fmt.Sprintf(`{"action":"get","node":{"key":"%s","dir":true,"modifiedIndex":%d,"createdIndex":%[2]d}}`, key, minted),
			open(t, http.MethodGet, link, "", "").text(t, http.StatusOK))

		first := register(t, d, token, 1)
		index := first.Node.CreatedIndex
		require.Equal(t, v2Reply{Action: "create", Node: v2Node{Key: key + "/1", Value: registration(1), CreatedIndex: index, ModifiedIndex: index}}, first)
		require.Equal(t, first, register(t, other, token, 1), "a repeat")
		changed := v2(t, http.StatusPreconditionFailed, http.MethodPut, link+"/1?prevExist=false", form(registration(9)))
		require.Equal(t, 105, changed.ErrorCode)
		require.Equal(t, "Key already exists", changed.Message)
		require.Equal(t, first, v2(t, http.StatusOK, http.MethodGet, fmt.Sprintf("%s/1?wait=true&waitIndex=%d", link, index), ""))

		listed, err := strconv.ParseInt(open(t, http.MethodGet, link, "", "").header.Get("X-Etcd-Index"), 10, 64)
		require.NoError(t, err)
		wait := link + "?recursive=true&wait=true&waitIndex=%d"
		pending := open(t, http.MethodGet, fmt.Sprintf(wait, listed+1), "", "")
		second, third := register(t, other, token, 2), register(t, other, token, 3)
		require.Equal(t, second, pending.v2(t, http.StatusOK))
		require.Equal(t, third, v2(t, http.StatusOK, http.MethodGet, fmt.Sprintf(wait, second.Node.ModifiedIndex+1), ""))
		require.Equal(t, "cluster is full", v2(t, http.StatusConflict, http.MethodPut, link+"/4", form(registration(4))).Message)
	})

	t.Run("one token serves both protocols", func(t *testing.T) {
		token := d.Mint(2)
		watch := watchMembers(t, client, token)
		register(t, other, token, 1)
		pending := open(t, http.MethodGet, other.URL+"/"+token+"?wait=true&recursive=true", "", "")
		for range 2 {
			_, err := client.Put(rig.Bounded(t), memberKey(token, "2"), registration(2))
			require.NoError(t, err)
		}
		both := []string{registration(1), registration(2)}
		require.Equal(t, registration(2), pending.v2(t, http.StatusOK).Node.Value)
		require.Equal(t, both, announced(t, watch, 2))
		require.Equal(t, both, listV2(t, other, token))
		require.Equal(t, both, listV3(t, client, token))
	})

	t.Run("a watch announces neither a repeat nor a freed slot", func(t *testing.T) {
		token := d.Mint(3)
		watch := watchMembers(t, client, token)
		register(t, d, token, 1)
		require.Equal(t, []string{registration(1)}, announced(t, watch, 1))
		register(t, d, token, 1)
		require.Equal(t, "delete", v2(t, http.StatusOK, http.MethodDelete, d.URL+"/"+token+"/1", "").Action)
		require.Equal(t, 100, v2(t, http.StatusNotFound, http.MethodDelete, d.URL+"/"+token+"/1", "").ErrorCode)
		register(t, d, token, 2)
		require.Equal(t, []string{registration(2)}, announced(t, watch, 1))
	})

	t.Run("waits replay members from before a compaction", func(t *testing.T) {
		token := d.Mint(3)
		first := register(t, d, token, 1)
		register(t, d, token, 2)
		discardHistory(t, store.Client())
		from := first.Node.CreatedIndex
		require.Equal(t, []string{registration(1), registration(2)}, announced(t, watchMembers(t, client, token, clientv3.WithRev(from)), 2))
		require.Equal(t, first, v2(t, http.StatusOK, http.MethodGet, fmt.Sprintf("%s/%s?wait=true&waitIndex=%d", d.URL, token, from), ""))
	})

	// race has ten members register at once through both services.
	race := func(t *testing.T, token string, value func(n int) string) (won []string) {
		statuses := make([]int, 10)
		var racers errgroup.Group
		for i := range statuses {
			racers.Go(func() error {
				link := []string{d.URL, other.URL}[i%2] + "/" + token
				resp, err := send(t.Context(), http.MethodPut, fmt.Sprintf("%s/%x", link, i+1), form(value(i+1)), "")
				if err != nil {
					return err
				}
				statuses[i] = resp.StatusCode
				return resp.Body.Close()
			})
		}
		require.NoError(t, racers.Wait())
		for i, status := range statuses {
			if status == http.StatusCreated {
				won = append(won, value(i+1))
			} else {
				require.Equal(t, http.StatusConflict, status)
			}
		}
		require.ElementsMatch(t, won, listV2(t, other, token))
		require.ElementsMatch(t, won, listV3(t, client, token))
		return won
	}
	t.Run("registration is atomic across services", func(t *testing.T) {
		for range 10 {
			require.Len(t, race(t, d.Mint(3), registration), 3)
			require.Len(t, race(t, d.Mint(3), func(n int) string { return fmt.Sprint("same=http://127.0.0.1:", n) }), 1)
			require.Len(t, race(t, d.Mint(3), func(n int) string { return fmt.Sprintf("m%d=http://127.0.0.1:1", n) }), 1)
		}
	})

	t.Run("a v3 put to a full token changes nothing", func(t *testing.T) {
		token := d.Mint(1)
		register(t, d, token, 1)
		full := requests(d, "register", "full")
		_, err := client.Put(rig.Bounded(t), memberKey(token, "2"), registration(2))
		require.NoError(t, err, "etcd would retry an error forever")
		require.Equal(t, full+1, requests(d, "register", "full"))
		require.Equal(t, []string{registration(1)}, listV3(t, client, token))
		require.Contains(t, page(t, d.URL+"/"+token), "cluster is full")
	})

	t.Run("members written straight to etcd count up to the size", func(t *testing.T) {
		token := d.Mint(1)
		for _, n := range []int{2, 1} {
			_, err := store.Client().Put(rig.Bounded(t), storedRoot(token)+"/members/"+strconv.Itoa(n), registration(n))
			require.NoError(t, err)
		}
		require.Equal(t, []string{registration(2)}, listV2(t, d, token))
	})

	t.Run("the page waits for a change, and escapes names", func(t *testing.T) {
		link := d.URL + "/" + d.Mint(2)
		version := regexp.MustCompile(`data-version="(.*?)"`).FindStringSubmatch(page(t, link))[1]
		var joining errgroup.Group
		joining.Go(func() error {
			resp, err := send(t.Context(), http.MethodPut, link+"/1", form("<b>x</b>=http://127.0.0.1:1"), "")
			if err != nil {
				return err
			}
			return resp.Body.Close()
		})
		changed := page(t, link+"?after="+version)
		require.NoError(t, joining.Wait())
		require.Contains(t, changed, "&lt;b&gt;x&lt;/b&gt;")
		require.NotContains(t, changed, "<b>")
	})
}
