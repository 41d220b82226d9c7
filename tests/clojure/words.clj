;; Counts and sorts words with lazy sequences and persistent maps. Prints the nanoseconds per round once a second.
(require '[clojure.string :as string])

(def text (string/join " " (map #(Long/toString (mod (* % %) 7919) 36) (range 5000))))

(defn commonest []
  (->> (string/split text #" ")
       (map string/upper-case)
       (group-by first)
       (mapcat (fn [[_ words]] (frequencies words)))
       (sort-by (juxt (comp - val) key))
       (take 10)
       doall))

(dotimes [_ (Long/parseLong (first *command-line-args*))]
  (let [start (System/nanoTime)]
    (loop [rounds 1]
      (commonest)
      (let [elapsed (- (System/nanoTime) start)]
        (if (< elapsed 1000000000)
          (recur (inc rounds))
          (println (double (/ elapsed rounds))))))))
